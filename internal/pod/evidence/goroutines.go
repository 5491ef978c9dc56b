package evidence

import (
	"slices"
	"strings"
	"time"
)

// Stacks is what the goroutines of the node's Go programs were seen to do.
type Stacks struct {
	// Kubelet and Runtime have the goroutines that are waiting, whichever pod they work for.
	Kubelet, Runtime []Goroutine
	// Plugins has the same for the plugins that one of those is calling.
	Plugins []Goroutine
	// MainLoop is the kubelet's syncLoop while it is not waiting for work, followed by those that it waits for.
	MainLoop []Goroutine
	// Blind says why a program could not be looked into.
	Blind []string
}

// Goroutine is one goroutine that waits. Nothing else of its program's memory is kept.
type Goroutine struct {
	Of   ProcessRef
	Role Role // empty for a plugin
	ID   uint64
	// Wait is its state as Go prints it, such as "select" or "sync.Mutex.Lock".
	Wait   string
	Frames []Frame // innermost first
	// Still is for how long it has been seen with this same stack.
	Still time.Duration
	// Pod is the UID of the pod that it works for, if that is clear. Unlike a frame's Names, it rests on no single slot.
	Pod string
	// Container is the ID of the container that a goroutine of the kubelet is stopping, if that is clear.
	Container string
	// Image is the one that a goroutine of the runtime is pulling, if a pod needs it, and Spool names where it goes.
	Image, Spool string `json:"-"`

	// In Snapshot.Work, Depth is the number of goroutines that wait for it, one through the other. Holds is set if the
	// last of them waits for a lock that this one appears to hold, and otherwise that one has started it.
	Depth int
	Holds bool
}

// Frame is a function on a goroutine's stack.
type Frame struct {
	// Function has its package's whole path, as in "k8s.io/kubernetes/pkg/volume/csi.(*csiDriverClient).NodeStageVolume".
	Function string
	// Names are those that crilens already knew and that the frame points at: UIDs of pods, IDs of sandboxes and
	// containers, and the names of images, volumes and plugins. A stale slot of the stack can point at one too.
	// The nearest come first. They are read only in a plugin and in a call to one, and never for plumbing.
	Names []string
	// Arguments are those of Names that its arguments are, or have in a field. An argument that the function needs after
	// its first call is never stale.
	Arguments []string
}

// In reports whether one of its functions has one of the parts in its name.
func (g Goroutine) In(parts ...string) bool {
	_, in := g.FrameIn(parts...)
	return in
}

// FrameIn returns the innermost such frame.
func (g Goroutine) FrameIn(parts ...string) (Frame, bool) {
	f := find(g.Frames, func(f Frame) bool { return f.In(parts...) })
	return f, f.Function != ""
}

// In reports whether the function has one of the parts in its name.
func (f Frame) In(parts ...string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(f.Function, part) })
}

// Mentions reports whether any frame points at the name.
func (g Goroutine) Mentions(name string) bool {
	return slices.ContainsFunc(g.Frames, func(f Frame) bool { return slices.Contains(f.Names, name) })
}

// Short is the function with only the last element of its package's path.
func (f Frame) Short() string {
	path, _, _ := strings.Cut(f.Function, "[") // type arguments have paths of their own
	return f.Function[strings.LastIndexByte(path, '/')+1:]
}

// Package is the path of the function's package.
func (f Frame) Package() string {
	short := f.Short()
	name, _, _ := strings.Cut(short, ".")
	return f.Function[:len(f.Function)-len(short)+len(name)]
}

// Standard reports whether the function is in Go's standard library.
func (f Frame) Standard() bool {
	first, _, _ := strings.Cut(f.Package(), "/")
	return first != "main" && !strings.Contains(first, ".")
}

// plumbing has the libraries that carry calls and run loops, and so say nothing of what is being done.
var plumbing = []string{
	"google.golang.org/", "golang.org/x/", "go.opentelemetry.io/", "github.com/grpc-ecosystem/", "github.com/containerd/ttrpc",
	"github.com/containerd/otelttrpc", "k8s.io/apimachinery/", "k8s.io/client-go/", "k8s.io/utils/",
}

// Plumbing reports whether the function is in the standard library, or in one that only carries calls or runs loops.
func (f Frame) Plumbing() bool {
	return f.Standard() || slices.ContainsFunc(plumbing, func(prefix string) bool { return strings.HasPrefix(f.Function, prefix) })
}

// Innermost returns the index of the innermost frame that is not plumbing, or else that of the outermost.
func (g Goroutine) Innermost() int {
	if i := slices.IndexFunc(g.Frames, func(f Frame) bool { return !f.Plumbing() }); i >= 0 {
		return i
	}
	return len(g.Frames) - 1
}

// Idle reports whether it is a pod worker of the kubelet that waits to be given work.
func (g Goroutine) Idle() bool {
	return g.Wait == "chan receive" && strings.HasSuffix(g.Frames[g.Innermost()].Function, ".podWorkerLoop")
}

// Pauses reports whether it sleeps between tries, which shows the same stack at each look without a hang.
func (g Goroutine) Pauses() bool {
	waiter := slices.IndexFunc(g.Frames, func(f Frame) bool { return !f.Standard() })
	return g.Wait == "sleep" || g.Wait == "select" && waiter >= 0 && g.Frames[waiter].Package() == "k8s.io/apimachinery/pkg/util/wait"
}

// CallsShim reports whether it waits for a shim's answer.
func (g Goroutine) CallsShim() bool {
	return g.In("containerd/ttrpc.(*Client).") && !g.In("containerd/nri/")
}

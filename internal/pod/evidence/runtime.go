package evidence

import (
	"math"
	"slices"
	"strings"
	"time"

	"github.com/distribution/reference"

	"github.com/crilens/crilens/internal/pod/step"
)

// Runtime is what the runtime says of itself over the CRI.
type Runtime struct {
	Socket        string
	Name, Version string // such as "containerd" or "cri-o"
	// Down is the error from a runtime that cannot be listed. Refuses is set if that is its own answer, and not for
	// want of a connection.
	Down    string
	Refuses bool
	// Silent is for how long it has left a list call unanswered.
	Silent time.Duration
	// NetworkNotReady is its reason for reporting that it cannot set up pod networks.
	NetworkNotReady string
	Layout          Layout
	// Listed is when Pods was read, which is long ago if the runtime is down or silent.
	Listed time.Time
	// Pods has all that the runtime holds, by pod UID.
	Pods map[string]*RuntimePod
	// OtherSignal is true for the ID of a container that is being stopped, if its stop signal is not SIGTERM or the
	// runtime is yet to tell.
	OtherSignal map[string]bool `json:",omitempty"`
}

// RuntimePod is what the runtime holds of one pod, oldest first.
type RuntimePod struct {
	Pod    PodRef
	Labels map[string]string
	// FromAPI is set for a pod that the kubelet had from the API server, as opposed to a static one.
	FromAPI    bool
	Sandboxes  []Sandbox
	Containers []Container
}

// Sandbox is a pod sandbox as the runtime lists it.
type Sandbox struct {
	ID      string
	Ready   bool
	Handler string
	Attempt uint32
	Created time.Time
	// Foreign is set if it lacks the label by which the kubelet finds a pod's sandboxes and containers.
	Foreign bool
}

// ContainerState is the CRI's state of a container.
type ContainerState string

// The states of a container.
const (
	Created      ContainerState = "created"
	Running      ContainerState = "running"
	Exited       ContainerState = "exited"
	UnknownState ContainerState = "unknown"
)

// Container is a container as the runtime lists it.
type Container struct {
	ID, SandboxID, Name string
	Attempt             uint32
	State               ContainerState
	Created             time.Time
	Foreign             bool // as for a sandbox
}

// Latest returns the newest attempt of a container.
func (p RuntimePod) Latest(name string) (Container, bool) {
	for _, c := range slices.Backward(p.Containers) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

// Running counts the pod's containers that run.
func (p RuntimePod) Running() (n int) {
	for _, c := range p.Containers {
		if c.State == Running {
			n++
		}
	}
	return n
}

// Alive reports whether a sandbox or a container of the pod runs.
func (p RuntimePod) Alive() bool {
	return p.Running() > 0 || slices.ContainsFunc(p.Sandboxes, func(s Sandbox) bool { return s.Ready })
}

// ListedAnew reports whether the runtime's lists are from this inspection.
func (n *Node) ListedAnew() bool {
	return n.Runtime.Down == "" && n.Runtime.Silent == 0 && !n.Runtime.Listed.IsZero()
}

// NameOf is empty for a sandbox, and for a container that the runtime does not list.
func (p RuntimePod) NameOf(id string) string {
	return find(p.Containers, func(c Container) bool { return c.ID == id }).Name
}

// IDs lists those of the pod's sandboxes and containers.
func (p RuntimePod) IDs() (ids []string) {
	for _, s := range p.Sandboxes {
		ids = append(ids, s.ID)
	}
	for _, c := range p.Containers {
		ids = append(ids, c.ID)
	}
	return ids
}

// Owners returns the pod's UID for the ID of each sandbox and container that the runtime lists, or that one of the
// steps names.
func (r Runtime) Owners(steps ...Snapshot) map[string]string {
	owners := map[string]string{}
	for uid, pod := range r.Pods {
		for _, id := range pod.IDs() {
			owners[id] = uid
		}
	}
	for _, s := range steps {
		if s.Pod.UID != "" {
			owners[s.SandboxID], owners[s.ContainerID] = s.Pod.UID, s.Pod.UID
		}
	}
	delete(owners, "")
	return owners
}

// Downloads tells for how long the node's pulls have stood still. Each inspection gets the previous one's value, also
// across a reload.
type Downloads struct {
	// Fingerprint stands for the offsets of all downloads, and for the layers being unpacked.
	Fingerprint string `json:"fingerprint"`
	// Since is the first inspection that found it.
	Since time.Time `json:"since"`
}

// PullLimit is how many pulls the kubelet runs at once.
type PullLimit int32

// The limits that are no number.
const (
	UnknownPullLimit PullLimit = 0
	NoPullLimit      PullLimit = math.MaxInt32
)

// PullPhase is what a pull is busy with.
type PullPhase string

// The phases of a pull.
const (
	// PullUnseen is a pull into which the runtime gives no view.
	PullUnseen PullPhase = "pulling"
	// PullInQueue is a pull that the kubelet has not yet asked for, while it runs as many as its settings allow.
	PullInQueue PullPhase = "queued"
	// PullResolving lasts until the manifest has arrived.
	PullResolving PullPhase = "resolving"
	// PullAwaitingSlot is a pull that the runtime holds back, because others use all of its download slots.
	PullAwaitingSlot PullPhase = "waiting"
	// PullPreparing is a pull that has its manifest and config, and is neither downloading nor unpacking a layer. The
	// runtime has the snapshotter prepare each layer before it does either.
	PullPreparing   PullPhase = "preparing"
	PullDownloading PullPhase = "downloading"
	// PullUnpacking is a pull that unpacks a layer, and has no download open.
	PullUnpacking PullPhase = "unpacking"
)

// Pull is what the runtime shows of the image that a pod is waiting for. It is zero for a pod that
// waits for none. While the kubelet backs off, at most Image is set: it tells an image volume from the container.
type Pull struct {
	// ID is the same for one pull wherever it is seen.
	ID string
	// Pod is zero for a pull whose pod is not known.
	Pod PodRef
	// Image may be a repository only, or empty, for a pull that the kubelet did not ask for. It is also empty if it
	// cannot be told which of the pod's images this is.
	Image string
	// Sandbox is set for the pause image, which the runtime pulls inside RunPodSandbox.
	Sandbox bool
	Phase   PullPhase
	// Since is when this attempt began; zero in the queue.
	Since time.Time
	// Unseen says why the phase is PullUnseen.
	Unseen string
	// Guessed is set when the downloads could also be those of another pull that began at the same time.
	Guessed bool
	// Contested is set when the pod may as well be queued behind the pull. Pod is then zero, and Image the repository.
	Contested bool

	// Layers are those that the node did not have already.
	Layers []Layer
	// Snapshotter is the one that has a layer of the pull already, if any does.
	Snapshotter string
	// Rate is in bytes per second, over the last half minute.
	Rate float64
	// Idle is for how long none of its downloads has moved and, while it is preparing, no layer was done.
	Idle time.Duration
	// NodeIdle is for how long no download on the node was seen to move, and no pull to go on to unpack another layer.
	NodeIdle time.Duration

	// Ahead are the pulls that this one waits for, oldest first.
	Ahead []Pull
	// In the queue, NotBefore is the earliest that the pod can have joined it. Retry is set if the pod's last pull
	// failed, so that the kubelet may only be backing off.
	NotBefore time.Time
	Retry     bool
}

// Layer is one layer of an image on its way to the node. In a spool it has no Digest and no Size.
type Layer struct {
	Digest     string
	Done, Size int64
	// Held is set while this pull, and not another that needs the same layer, is downloading it.
	Held bool
	// Inherited is set while all its bytes are from an earlier pull. If the registry cannot resume, containerd reads
	// them again and drops them, and shows nothing of that.
	Inherited bool
	// Unpacking is set from when the layer is downloaded and its turn has come, until it is unpacked.
	Unpacking bool
}

// Partial reports whether the layer's download has begun and not ended.
func (l Layer) Partial() bool { return l.Done > 0 && (l.Done < l.Size || l.Size == 0 && l.Held) }

// Bytes returns how much has been downloaded, and how much there is to download.
func (p Pull) Bytes() (done, total int64) {
	for _, l := range p.Layers {
		done += l.Done
		total += l.Size
	}
	return done, total
}

// RegistryOf returns the host from which an image is pulled; empty if its name is not valid.
func RegistryOf(image string) string {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return ""
	}
	if domain := reference.Domain(named); domain != "docker.io" {
		return domain
	}
	return "registry-1.docker.io"
}

// A Profile has what differs between runtimes. Collectors and causes read it, and never ask which runtime they are on.
// Only errors are elsewhere, in package errtable, as the kubectl plugin must match them without knowing the runtime.
type Profile struct {
	Name string // as in its Version reply
	Shim ShimKind
	// CreatesIn is the call in which the OCI runtime creates a container.
	CreatesIn step.Name
	// Root is its default store, if it does not say where that is.
	Root string
	// SignalAnnotation has a container's stop signal in the spec of a verbose status, if the status itself does not.
	SignalAnnotation string

	// Spools matches the directories into which it downloads, one for each pull. Without them it has a content store.
	Spools string
	// EndsStalledPull is the setting that ends a stalled pull, and who acts on it: "with SETTING WHO cuts such a pull".
	EndsStalledPull string

	// The rest have parts of the names of its functions. Handlers work for one pod at a time.
	Handlers []string
	// AwaitsExit wait for a container to use its grace period, and AwaitsExec for the shim of a hook or a probe to end.
	AwaitsExit, AwaitsExec []string
	// HoldsRetry keep a call waiting because an earlier attempt has reserved its name.
	HoldsRetry []string
	// Pulls are given the image, and FillsSpool have the spool in a variable.
	Pulls, FillsSpool []string
	Places            [][2]string // each with its plain words
}

// A ShimKind describes the program that supervises a runtime's containers.
type ShimKind struct {
	Prefix string // of the program's name
	// IDFlags and BundleFlags come before its container and its bundle. By default its working directory tells both.
	IDFlags, BundleFlags []string
	// ExecFlags mark one that runs a hook or a probe, and not a container.
	ExecFlags []string
	// The annotations in the bundle that its maker overwrites: the pod's log directory, and its UID.
	LogsKey, UIDKey string
	// Answers is set if it serves containerd's task API.
	Answers bool
}

// Profiles has containerd's first, which also serves for a runtime that has none.
var Profiles = []Profile{{
	Name: "containerd",
	Shim: ShimKind{
		Prefix: "containerd-shim", IDFlags: []string{"-id"}, Answers: true,
		LogsKey: "io.kubernetes.cri.sandbox-log-directory", UIDKey: "io.kubernetes.cri.sandbox-uid",
	},
	CreatesIn:       step.StartContainer,
	EndsStalledPull: "enforce.pullStall the proxy",
	Handlers:        []string{"server.(*criService).", "/images.(*GRPCCRIImageService).", "/images.(*CRIImageService).PullImage"},
	AwaitsExit:      []string{").waitContainerStop"},
	Pulls:           []string{").PullImage", ").pullImage"},
	Places: [][2]string{
		{"/contrib/seccomp.", "loading the seccomp profile"},
		{"GenerateSeccompSpecOpts", "loading the seccomp profile"},
		{"/contrib/apparmor.", "loading the AppArmor profile"},
		{".createContainerLoggers", "opening the container's log"},
		{"go.etcd.io/bbolt.", "using its database"},
		{"/snapshots", "working on the container's filesystem"},
		{"/go-cni.", "working on the pod's network"},
		{"/netns.", "working on the pod's network namespace"},
		{"drainExecSyncIO", "reading the output of a command that has ended"},
		{").waitContainerStop", "confirming that the container has exited"},
	},
}, {
	Name: "cri-o",
	Shim: ShimKind{
		Prefix: "conmon", IDFlags: []string{"-c", "--cid"}, BundleFlags: []string{"-b", "--bundle"}, ExecFlags: []string{"-e", "--exec"},
		UIDKey: "io.kubernetes.pod.uid",
	},
	CreatesIn:        step.CreateContainer,
	Root:             "/var/lib/containers/storage",
	SignalAnnotation: "org.opencontainers.image.stopSignal",
	Spools:           "/var/tmp/container_images_storage*",
	EndsStalledPull:  "pull_progress_timeout CRI-O",
	Handlers:         []string{"/server.(*Server)."},
	AwaitsExit:       []string{").WaitOnStopTimeout", ").StopLoopForContainer"},
	AwaitsExec:       []string{").ExecSyncContainer"},
	HoldsRetry:       []string{").getResourceOrWait"},
	Pulls:            []string{"/server.(*Server).pullImage"},
	FillsSpool:       []string{"/copy.Image"},
	Places: [][2]string{
		{"/lockfile.", "locking its store of images and containers"},
		{"/config/seccomp.", "loading the seccomp profile"},
		{"/ocicni.", "working on the pod's network"},
		{").WaitOnStopTimeout", "confirming that the container has exited"},
	},
}}

// Profile returns the runtime's.
func (r Runtime) Profile() *Profile {
	return &Profiles[max(0, slices.IndexFunc(Profiles, func(p Profile) bool { return p.Name == r.Name }))]
}

// ShimNamed goes by a program's name alone, as CRI-O can run containerd's shims too. It is zero for any other program.
func ShimNamed(program string) ShimKind {
	return find(Profiles, func(p Profile) bool { return strings.HasPrefix(program, p.Shim.Prefix) }).Shim
}

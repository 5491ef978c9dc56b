package evidence

import (
	"strings"

	"github.com/crilens/crilens/internal/pod/step"
)

// A Profile has what differs between runtimes. Collectors and causes read it, and never ask which runtime they are on.
// Only errors are elsewhere, in package errtable, as the kubectl plugin must match them without knowing the runtime.
type Profile struct {
	// Name is the one in its Version reply.
	Name string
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

	// The lists below have parts of the names of its functions.

	// Handlers work for one pod at a time.
	Handlers []string
	// AwaitsExit wait for a container to use its grace period, and AwaitsExec for the shim of a hook or a probe to end.
	AwaitsExit, AwaitsExec []string
	// HoldsRetry keep a call waiting because an earlier attempt has reserved its name.
	HoldsRetry []string
	// Pulls have the image in a struct, and FillsSpool the spool.
	Pulls, FillsSpool []string
	// Places pairs some with plain words.
	Places [][2]string
}

// A ShimKind describes the program that supervises a runtime's containers.
type ShimKind struct {
	// Prefix begins the program's name.
	Prefix string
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
	Handlers: []string{
		"/server.(*criService).", "/sbserver.(*criService).", "/images.(*GRPCCRIImageService).", "/images.(*CRIImageService).PullImage",
	},
	AwaitsExit: []string{").waitContainerStop"},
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
	for i := range Profiles {
		if Profiles[i].Name == r.Name {
			return &Profiles[i]
		}
	}
	return &Profiles[0]
}

// ShimNamed goes by a program's name alone, as CRI-O can run containerd's shims too. It is zero for any other program.
func ShimNamed(program string) ShimKind {
	return find(Profiles, func(p Profile) bool { return strings.HasPrefix(program, p.Shim.Prefix) }).Shim
}

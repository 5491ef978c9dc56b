package lab

import (
	"os"
	"testing"

	"github.com/crilens/crilens/config"
)

// Addresses and paths inside every node.
const (
	NodeName = "lab"
	NodeIP   = "10.87.0.1"

	ProxySocket    = "/run/crilens/proxy.sock"
	AdminSocket    = "/run/crilens/admin.sock"
	MetricsAddress = "127.0.0.1:9464"

	CrilensProgram  = "/usr/local/bin/crilens"
	CrilensConfig   = "/etc/crilens/config.yaml"
	KubeletConfig   = "/var/lib/kubelet/config.yaml"
	AdminKubeconfig = "/etc/kubernetes/admin.conf"
)

// ContainerdVersion names a build of containerd, as tools/fetch does.
type ContainerdVersion string

// The versions of containerd that the lab has.
const (
	Containerd2  ContainerdVersion = "containerd"
	Containerd16 ContainerdVersion = "containerd-1.6"
)

// Options describes a node. The zero value is containerd 2 behind crilens, with the defaults of both.
type Options struct {
	Containerd ContainerdVersion
	// MaxConcurrentDownloads is containerd's limit on layers being downloaded; 0 keeps its default.
	MaxConcurrentDownloads int
	// LocalPull has containerd 2 pull in its CRI plugin, as 1.x does, and not in its transfer service.
	LocalPull bool
	// ProxySnapshotter has containerd keep all images and containers in the lab's snapshotter.
	ProxySnapshotter bool
	// NRI has containerd 2 launch an NRI plugin, and wait five minutes for any plugin's answer.
	NRI bool

	// WithoutCrilens points the kubelet at containerd, and does not start the proxy.
	WithoutCrilens bool
	// Mode, if it is config.Observe, points the kubelet at containerd and runs crilens beside it.
	Mode config.Mode
	// Config is the text of crilens's config file. Unless it has a metricsAddress, the lab's is added at the end.
	Config string
	// Env is added to crilens's environment, as NAME=value.
	Env []string

	// Jaeger starts Jaeger, and sends it the spans of crilens and of containerd 2.
	Jaeger bool
	// Controllers starts the controller manager and the scheduler.
	Controllers bool

	// ParallelPulls turns off the kubelet's queue of pulls.
	ParallelPulls bool
	// APIServer has further flags for the API server.
	APIServer string
	// ControllerManager has further flags for the controller manager.
	ControllerManager string
	// APIRelay has the kubelet reach the API server through a TCP relay, for StopAPIRelay.
	APIRelay bool
	// CredentialProvider gives the kubelet an image credential provider, for PrivateImage.
	CredentialProvider bool
	// Kubelet is YAML whose top-level keys replace those in the kubelet's config file.
	Kubelet string

	// MovedFolders puts containerd's root and state and the kubelet's root in other than their default places.
	MovedFolders bool
	// Diskless keeps containerd's root in memory. The disk, which other tests load, then cannot hold the runtime up.
	Diskless bool

	// Favoured gives the node the processors before all others, for a test that times what happens on it. It must need
	// much less than the whole machine, or the other tests starve.
	Favoured bool
	// StockStatistics has containerd 2 ask each shim for its statistics every second, as it does by default. Without it,
	// a test's node asks every 10 s.
	StockStatistics bool

	// Init is the node's PID 1, and runs its components. The default only reaps orphans, and restarts nothing.
	Init Init

	// joins is the node that has the control plane, if that is another.
	joins *Node
}

// Folders says where a node's components keep their files.
type Folders struct {
	ContainerdRoot, ContainerdState, KubeletRoot string
}

func (o Options) folders() Folders {
	if o.MovedFolders {
		return Folders{"/var/lib/data/images", "/run/data/tasks", "/var/lib/data/agent"}
	}
	return Folders{"/var/lib/containerd", "/run/containerd", "/var/lib/kubelet"}
}

// statisticsPeriod is how often containerd 2 asks each shim. At its default, that takes a tenth of the suite's CPU time.
func (o Options) statisticsPeriod() string {
	if o.StockStatistics || !testing.Testing() {
		return "1s"
	}
	return "10s"
}

// endpoint is the socket that the kubelet dials.
func (o Options) endpoint() string {
	if o.WithoutCrilens || o.observes() {
		return RuntimeSocket
	}
	return ByRuntime(ProxySocket, KubeletLink)
}

// observes reports whether crilens runs in observe mode. With CRILENS_LAB_OBSERVE set, it does so on each node without
// systemd, in place of the proxy or of snapshots.
func (o Options) observes() bool {
	_, plain := o.Init.(*plainInit)
	return o.Mode == config.Observe || plain && os.Getenv("CRILENS_LAB_OBSERVE") != ""
}

// Source is what the JSON of status and explain should name as its source on this node.
func (n *Node) Source() string {
	switch {
	case n.options.observes():
		return "observer"
	case n.options.WithoutCrilens, n.snapshots:
		return "snapshot"
	}
	return "proxy"
}

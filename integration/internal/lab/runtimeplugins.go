package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/plugin"
)

// SnapshotterName is the one that containerd knows the proxy snapshotter by.
const SnapshotterName = "copier"

// runtimePluginConfig returns containerd's default snapshotter, and the tables for its plugins.
func (o Options) runtimePluginConfig() (snapshotter, tables string) {
	snapshotter = "overlayfs"
	if o.ProxySnapshotter {
		snapshotter = SnapshotterName
		tables += fmt.Sprintf("\n[proxy_plugins.%s]\ntype = \"snapshot\"\naddress = %q\n", snapshotter, plugin.SnapshotterSocket)
		if o.Containerd != Containerd16 {
			tables += fmt.Sprintf("\n[[plugins.\"io.containerd.transfer.v1.local\".unpack_config]]\nplatform = \"linux\"\nsnapshotter = %q\n", snapshotter)
		}
	}
	if o.NRI {
		tables += "\n[plugins.\"io.containerd.nri.v1.nri\"]\nplugin_request_timeout = \"5m\"\nplugin_registration_timeout = \"1m\"\n"
	}
	return snapshotter, tables
}

// prepareRuntimePlugins comes before containerd's start.
func (n *Node) prepareRuntimePlugins() {
	n.t.Helper()
	if n.options.NRI {
		for _, path := range []string{plugin.LaunchedNRIPlugin, plugin.HostNRIPlugin, plugin.PodNRIPlugin} {
			n.CopyProgram(build(n.t, "integration", "labdriver"), path)
		}
	}
	if n.options.ProxySnapshotter {
		n.Mkdir(plugin.SnapshotterRoot)
		n.Mkdir(filepath.Dir(plugin.SnapshotterSocket))
		n.CopyProgram(build(n.t, "integration", "labdriver"), plugin.Snapshotter)
		n.Spawn(plugin.Snapshotter)
		n.Eventually("the snapshotter listens", func() error {
			_, err := os.Stat(n.Machine.Path(plugin.SnapshotterSocket))
			return err
		})
	}
}

// StartNRIPlugins connects two further plugins to containerd: one on the host, and one in a pod with a network of its
// own, which it returns. That one registers under another name than its program's.
func (n *Node) StartNRIPlugins() *corev1.Pod {
	n.t.Helper()
	n.requirePrivate("an NRI plugin")
	n.Mkdir(plugin.Held)
	n.Spawn(plugin.HostNRIPlugin, filepath.Base(plugin.HostNRIPlugin))
	pod := n.RunPod("nri-policy", Grace(0), func(pod *corev1.Pod) {
		for i, path := range []string{filepath.Dir(plugin.PodNRIPlugin), plugin.NRISockets, plugin.Held} {
			HostPath(fmt.Sprint("host-", i), path)(pod)
			pod.Spec.Containers[0].VolumeMounts[i].MountPath = path
		}
		pod.Spec.Containers[0].Command = []string{plugin.PodNRIPlugin, "balloons"}
	})
	for _, name := range []string{filepath.Base(plugin.HostNRIPlugin), "balloons"} {
		n.WaitLog(Containerd, name, "connected and synchronized")
	}
	return pod
}

// HangPlugin has the proxy snapshotter or an NRI plugin, given by its path, leave a call unanswered. With lock, it
// waits for a child, iptables, which waits for a file lock that the fault's PID holds.
func (n *Node) HangPlugin(program, call string, lock bool) *Fault {
	n.t.Helper()
	n.requirePrivate("a hung plugin")
	file := filepath.Join(plugin.Held, filepath.Base(program), call)
	n.Remove(file + ".hit")
	if !lock {
		n.WriteFile(file, "")
		f := n.newFault(func() { n.Remove(file) })
		f.file = file
		return f
	}
	holder := n.hold(fault.LockHolder, "/run/"+n.unique("plugin")+".lock")
	n.WriteFile(file, strings.Join([]string{fault.LockWaiter, holder.Path}, " "))
	f := n.newFault(func() { n.Remove(file); holder.Lift() })
	f.PID, f.Path, f.file = holder.PID, holder.Path, file
	return f
}

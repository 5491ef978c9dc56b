package integration

import (
	"strconv"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/crilens/crilens/integration/internal/lab"
)

// publicReports each rebuild the mechanism of a report on GitHub, and take nothing else from it.
var publicReports = []struct {
	issue      string
	rebuild    func(*testing.T, *lab.Node) *corev1.Pod
	code, says string
	// shows, if set, is in the output of the advice's command, which is run with that program.
	program, shows string
}{
	{"openebs/mayastor#1150", initWaitsForAService, "init-running", "wait-for-store has not exited", "", ""},
	{"helm/charts#139", initFails, "crash-loop", "tidy keeps exiting (exit code 1,", "", ""},
	// There is no cause while the startup probe has tries left.
	{"nextcloud/helm#328", probesOnTheWrongPort, "", "listens on port 80, and not on the probe's port 8080", "", ""},
	{"kubernetes/kubernetes#51853", oneClaimTwice, "volume-not-ready", "pages and uploads both name claim", "kubectl", "uploads"},
	{"kubernetes/kubernetes#88166", downwardAPIOfNoContainer, "volume-not-ready", "container renamed, which the pod does not have", "kubectl", "renamed"},
	{"dims/docker-flexvol#6", flexDriverPrintsNoJSON, "volume-not-ready", "(FlexVolume driver example.com/chatty)", "kubectl", "invalid character"},
	{"rancher/rke2#973", runcCreateHangs, "oci-runtime-hung", "runc (create)", "ps", "runc"},
	{"containerd/containerd#6953", netnsMountedElsewhere, "step-failed", "still mounted somewhere else", "grep", "/run/netns-copy/"},
	{"dell/csm#146", volumeInUse, "volume-not-released", "a process on the node is using it", "ps", "sleep"},
	{"kubernetes/kubernetes#51835", volumeMountedElsewhere, "volume-not-released", "a copy of the mount is left elsewhere", "grep", "/run/pod-copy/"},
	{"google/gvisor#9834", rootfsInUse, "runtime-blocked", "a process on the node is using it", "ps", "sleep"},
	{"containerd/containerd#11984", sandboxOutsideItsCgroup, "process-unkillable", "sandbox is outside its cgroup", "cat", "/kubepods/besteffort\n"},
}

func TestLongPublicReports(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets})
	var pods []*corev1.Pod
	for _, report := range publicReports {
		pods = append(pods, report.rebuild(t, n))
	}
	for i, report := range publicReports {
		t.Run(pods[i].Name, func(t *testing.T) {
			n := n.For(t)
			got := n.WaitExplain(pods[i], "the culprit of "+report.issue, func(e lab.Explanation) bool {
				return e.Cause.Code == report.code && strings.Contains(e.Cause.Summary+e.Doing, report.says)
			})
			t.Logf("%s: %s%s", report.issue, got.Cause.Summary, got.Doing)
			if report.program != "" {
				requireMentions(t, follow(t, n, pods[i], report.program), report.shows)
			}
		})
	}
}

func initWaitsForAService(_ *testing.T, n *lab.Node) *corev1.Pod {
	return n.Create(n.Pod("waits", lab.InitContainer("wait-for-store", "sh", "-c", "until nc "+lab.NodeIP+" 2399 </dev/null; do sleep 1; done")))
}

func initFails(_ *testing.T, n *lab.Node) *corev1.Pod {
	return n.Create(n.Pod("fails", lab.InitContainer("tidy", "rm", "/data/lost+found")))
}

func probesOnTheWrongPort(_ *testing.T, n *lab.Node) *corev1.Pod {
	return n.Create(n.Pod("port", lab.Script("exec httpd -f -p 80"), func(pod *corev1.Pod) {
		get := corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/", Port: intstr.FromInt32(8080)}}
		pod.Spec.Containers[0].StartupProbe = &corev1.Probe{ProbeHandler: get, PeriodSeconds: 2, FailureThreshold: 300}
		pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{ProbeHandler: get, PeriodSeconds: 2}
	}))
}

func claimOf(v *lab.LocalVolume) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: v.Name}}
}

func oneClaimTwice(_ *testing.T, n *lab.Node) *corev1.Pod {
	claim := claimOf(n.NewLocalVolume(0))
	return n.Create(n.Pod("twice", lab.Volume("pages", claim), lab.Volume("uploads", claim)))
}

func downwardAPIOfNoContainer(_ *testing.T, n *lab.Node) *corev1.Pod {
	item := corev1.DownwardAPIVolumeFile{Path: "cpu", ResourceFieldRef: &corev1.ResourceFieldSelector{ContainerName: "renamed", Resource: "limits.cpu"}}
	source := corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{Items: []corev1.DownwardAPIVolumeFile{item}}}
	return n.Create(n.Pod("downward", lab.Volume("info", source)))
}

func flexDriverPrintsNoJSON(_ *testing.T, n *lab.Node) *corev1.Pod {
	// The kubelet runs a driver as soon as it appears, so it must be whole by then.
	n.WriteFile("/var/lib/lab/example.com~chatty/chatty", `#!/bin/sh
case $1 in
init) echo '{"status": "Success", "capabilities": {"attach": false}}' ;;
mount) echo "$2"; echo '{"status": "Success"}' ;;
unmount) echo '{"status": "Success"}' ;;
*) echo '{"status": "Not supported"}' ;;
esac
`)
	n.Run("sh", "-ec", "cd /var/lib/lab; chmod +x example.com~chatty/chatty; mv example.com~chatty volume-plugins/; touch volume-plugins/*/chatty")
	return n.Create(n.Pod("flex", lab.Volume("data", corev1.VolumeSource{FlexVolume: &corev1.FlexVolumeSource{Driver: "example.com/chatty"}})))
}

func runcCreateHangs(_ *testing.T, n *lab.Node) *corev1.Pod {
	pod := n.Pod("runc")
	n.HangRunc(pod, lab.RuncHang{Verb: "create"})
	return n.Create(pod)
}

// sandboxPID has the node read the cgroup, which gives PIDs in the reader's namespace.
func sandboxPID(n *lab.Node, pod *corev1.Pod) string {
	return strings.TrimSpace(n.Run("cat", "/sys/fs/cgroup/pids/kubepods/besteffort/pod"+string(pod.UID)+"/"+n.Sandboxes(pod)[0].GetId()+"/cgroup.procs"))
}

// netnsMountedElsewhere leaves a copy of the mount that containerd's unmount does not reach. Old kernels counted
// those in other mount namespaces too.
func netnsMountedElsewhere(t *testing.T, n *lab.Node) *corev1.Pod {
	pod := n.RunPod("netns")
	n.Run("sh", "-ec", `mkdir /run/netns-copy; mount --bind /run/netns /run/netns-copy; mount --make-private /run/netns-copy
for file in /run/netns/*; do
	if [ "$(stat -c %i "$file")" = "$(stat -Lc %i "/proc/$0/ns/net")" ]; then mount --bind "$file" "/run/netns-copy/${file##*/}"; exit; fi
done; exit 1`, sandboxPID(n, pod))
	t.Cleanup(func() { n.Run("umount", "--lazy", "/run/netns-copy") })
	n.Delete(pod)
	return pod
}

func volumeInUse(t *testing.T, n *lab.Node) *corev1.Pod {
	volume := n.NewLocalVolume(0)
	pod := n.RunPod("busy", lab.Volume("data", claimOf(volume)))
	mount := "/var/lib/kubelet/pods/" + string(pod.UID) + "/volumes/kubernetes.io~local-volume/" + volume.Name
	user := n.Spawn("sh", "-ec", `cd "$0"; touch in-use; exec sleep 600`, mount)
	t.Cleanup(func() { _ = n.SignalProcess(user, syscall.SIGKILL) })
	n.Run("timeout", "30", "sh", "-c", `until [ -e "$0/in-use" ]; do sleep 0.1; done`, volume.Path)
	n.Delete(pod)
	return pod
}

// volumeMountedElsewhere leaves a copy of a volume's mount, under a path that ends like the volume's own.
func volumeMountedElsewhere(t *testing.T, n *lab.Node) *corev1.Pod {
	pod := n.RunPod("copied", lab.Volume("token", corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{}}))
	n.Run("sh", "-ec", `mkdir -p "/run/pod-copy$0"; mount --rbind "$0" "/run/pod-copy$0"; mount --make-rprivate "/run/pod-copy$0"`, "/var/lib/kubelet/pods/"+string(pod.UID))
	t.Cleanup(func() { n.Run("umount", "--lazy", "/run/pod-copy/var/lib/kubelet/pods/"+string(pod.UID)) })
	n.Delete(pod)
	return pod
}

// rootfsInUse has a process of the node outlive the container in its root filesystem.
func rootfsInUse(t *testing.T, n *lab.Node) *corev1.Pod {
	pod := n.RunPod("rootfs")
	_, id, _ := strings.Cut(pod.Status.ContainerStatuses[0].ContainerID, "://")
	rootfs := "/run/containerd/io.containerd.runtime.v2.task/k8s.io/" + id + "/rootfs"
	user := n.Spawn("sh", "-ec", `cd "$0"; touch in-use; exec sleep 600`, rootfs)
	t.Cleanup(func() { _ = n.SignalProcess(user, syscall.SIGKILL) })
	n.Run("timeout", "30", "sh", "-c", `until [ -e "$0/in-use" ]; do sleep 0.1; done`, rootfs)
	n.Delete(pod)
	return pod
}

// sandboxOutsideItsCgroup hides a process from runc, which goes by the cgroup to kill what has no PID namespace.
func sandboxOutsideItsCgroup(t *testing.T, n *lab.Node) *corev1.Pod {
	pod := n.RunPod("strayed", func(pod *corev1.Pod) { pod.Spec.HostPID, pod.Spec.HostNetwork = true, true })
	pid, err := strconv.Atoi(sandboxPID(n, pod))
	if err != nil {
		t.Fatal(err)
	}
	n.Run("sh", "-ec", `for procs in /sys/fs/cgroup/*/kubepods/besteffort/cgroup.procs; do echo "$0" >"$procs"; done`, strconv.Itoa(pid))
	t.Cleanup(func() { _ = n.SignalProcess(pid, syscall.SIGKILL) })
	n.Delete(pod)
	return pod
}

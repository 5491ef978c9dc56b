package integration

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// hungPod is a pod that a fault holds up, and what crilens has to say about it.
type hungPod struct {
	pod        *corev1.Pod
	code, step string
	says       string
	// The culprit, where the evidence must name one.
	pid  int
	path string
	// quiet is set if the pod is within its budget, and so gets no event.
	quiet bool
	lift  func()
}

// hangs each make one fault that concerns one pod, so that all can be in force at once.
var hangs = slices.Concat([]func(*lab.Node) hungPod{
	cniWaitsForALock, cniHangsOnDelete, runcHangsForAContainer, ociHookHangs,
	runtimeOnADeadMount, kubeletOnADeadMount, hookOnADeadMount, frozenContainer, unreapedChild, deafContainer, ownershipWalkIsHeld,
}, lab.ByRuntime(containerdHangs, nil))

// Under CRI-O a sandbox has no process, and conmon holds up no call in these ways.
var containerdHangs = []func(*lab.Node) hungPod{runcHangsForTheSandbox, stoppedShim, scannerHoldsALog, hookLeavesAChild}

func cniWaitsForALock(n *lab.Node) hungPod {
	pod := n.Pod("cni-lock")
	fault := n.HangCNI(pod, lab.CNIHang{Lock: true})
	return hungPod{
		pod: n.Create(pod), code: "cni-hung", step: "RunPodSandbox", says: "CNI plugin lab-cni (ADD) is waiting for a file lock",
		pid: fault.PID, path: fault.Path, lift: fault.Lift,
	}
}

func cniHangsOnDelete(n *lab.Node) hungPod {
	pod := n.RunPod("cni-del")
	fault := n.HangCNI(pod, lab.CNIHang{OnDel: true})
	n.Delete(pod)
	return hungPod{pod: pod, code: "cni-hung", step: "StopPodSandbox", says: "lab-cni (DEL)", pid: fault.WaitHit(), lift: fault.Lift}
}

func runcHangsForTheSandbox(n *lab.Node) hungPod {
	pod := n.Pod("runc-sandbox")
	fault := n.HangRunc(pod, lab.RuncHang{Verb: "create"})
	return hungPod{pod: n.Create(pod), code: "oci-runtime-hung", step: "RunPodSandbox", says: "runc (create)", pid: fault.WaitHit(), lift: fault.Lift}
}

// The shim holds the task's lock meanwhile, and so does not answer State either.
func runcHangsForAContainer(n *lab.Node) hungPod {
	pod := n.Pod("runc-app")
	fault := n.HangRunc(pod, lab.RuncHang{Verb: "start", Container: lab.App})
	return hungPod{pod: n.Create(pod), code: "oci-runtime-hung", step: "StartContainer", says: "runc (start)", pid: fault.WaitHit(), lift: fault.Lift}
}

// The hook is put in the bundle while the wrapper waits, and the real runc then runs it.
func ociHookHangs(n *lab.Node) hungPod {
	const hook, gate = "/opt/lab/gpu-hook", "/run/gpu-hook"
	n.WriteFile(hook, "#!/bin/sh\nread line < "+gate+"\n")
	n.Run("chmod", "+x", hook)
	n.Run("mkfifo", gate)
	pod := n.Pod("oci-hook")
	wrapper := n.HangRunc(pod, lab.RuncHang{Verb: "create", Container: lab.App})
	n.Create(pod)
	runc, _ := n.Process(wrapper.WaitHit())
	spec := runc.Argv[slices.Index(runc.Argv, "--bundle")+1] + "/config.json"
	n.WriteFile(spec, strings.Replace(n.ReadFile(spec), "{", `{"hooks": {"createRuntime": [{"path": "`+hook+`"}]},`, 1))
	wrapper.Lift()
	return hungPod{
		pod: pod, code: "oci-runtime-hung", step: createsIn, says: n.OCIRuntime() + " (create) is waiting for its child gpu-hook",
		pid: pidOf(n, "/bin/sh", hook), lift: func() { n.Run("sh", "-c", "echo > "+gate) },
	}
}

func runtimeOnADeadMount(n *lab.Node) hungPod {
	mount := n.DeadMount()
	return hungPod{
		pod: n.Create(n.Pod("mount-runtime", lab.HostPath("data", mount.Path))), code: "mount-blocked", step: "CreateContainer",
		says: "the runtime is blocked on volume data", pid: n.PID(lab.Runtime), path: mount.Path, lift: mount.Lift,
	}
}

// The kubelet checks a host path that has a type, here through a symbolic link.
func kubeletOnADeadMount(n *lab.Node) hungPod {
	mount := n.DeadMount()
	n.Run("ln", "-s", mount.Path, "/run/link")
	source := corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/run/link", Type: new(corev1.HostPathDirectory)}}
	return hungPod{
		pod: n.Create(n.Pod("mount-kubelet", lab.Volume("data", source))), code: "mount-blocked", step: "VolumeSetup",
		says: "the kubelet is blocked on volume data", pid: n.PID(lab.Kubelet), path: mount.Path, lift: mount.Lift,
	}
}

func hookOnADeadMount(n *lab.Node) hungPod {
	mount := n.DeadMount()
	hook := lab.Exec("sh", "-c", "ls /mounts/"+path.Base(mount.Path)+"/s3cret; true")
	return hungPod{
		pod:  n.Create(n.Pod("mount-hook", lab.HostPath("mounts", path.Dir(mount.Path)), lab.PostStart(hook))),
		code: "mount-blocked", step: "PostStartHook", says: "in container app is blocked on volume mounts", path: mount.Path, lift: mount.Lift,
	}
}

func hookLeavesAChild(n *lab.Node) hungPod {
	pod := n.Create(n.Pod("hook-child", lab.PostStart(lab.Exec("sh", "-c", "/bin/tail -f /dev/null &"))))
	pid := pidOf(n, "/bin/tail", "-f", "/dev/null")
	return hungPod{
		pod: pod, code: "hook-hung", step: "PostStartHook", says: "has ended, but tail keeps its output open", pid: pid,
		lift: func() { _ = n.SignalProcess(pid, syscall.SIGKILL) },
	}
}

func stoppedShim(n *lab.Node) hungPod {
	pod := n.RunPod("shim", lab.Grace(2))
	fault := n.StopShim(pod)
	n.Delete(pod)
	return hungPod{pod: pod, code: "shim-unresponsive", step: "StopContainer", says: "shim is stopped", pid: fault.PID, lift: fault.Lift}
}

func frozenContainer(n *lab.Node) hungPod {
	// Under cgroup v2, SIGKILL ends a frozen task, so only the grace period is long.
	grace, control := int64(2), "/freezer.state"
	if !hasCgroupV1(n) {
		grace, control = 600, "/cgroup.freeze"
	}
	pod := n.RunPod("frozen", lab.Grace(grace))
	fault := n.FreezeCgroup(pod)
	n.Delete(pod)
	return hungPod{
		pod: pod, code: "cgroup-frozen", step: "StopContainer", says: "container app is frozen",
		path: fault.Path + control, quiet: !hasCgroupV1(n), lift: fault.Lift,
	}
}

// A PID namespace cannot end while it has a dead process whose parent, outside it, does not collect it.
func unreapedChild(n *lab.Node) hungPod {
	pod := n.RunPod("unkillable", lab.Script("exec /bin/sleep 7001"), lab.Grace(2))
	parent := n.Spawn("nsenter", "--pid", "--target", strconv.Itoa(pidOf(n, "/bin/sleep", "7001")), "sleep", "7002")
	pidOf(n, "sleep", "7002")
	_ = n.SignalProcess(parent, syscall.SIGSTOP)
	n.Delete(pod)
	return hungPod{
		pod: pod, code: "process-unkillable", step: "StopContainer", says: "collects a dead child", pid: parent,
		lift: func() { _ = n.SignalProcess(parent, syscall.SIGKILL) },
	}
}

func deafContainer(n *lab.Node) hungPod {
	pod := n.RunPod("deaf", lab.Script("exec /bin/sleep 7003"), lab.Grace(600))
	pid := pidOf(n, "/bin/sleep", "7003")
	n.Delete(pod)
	return hungPod{
		pod: pod, code: "sigterm-ignored", step: "StopContainer", says: "sleep in container app", pid: pid, quiet: true,
		lift: func() { _ = n.SignalProcess(pid, syscall.SIGKILL) },
	}
}

// crilens has no cause for a virus scanner that keeps containerd from opening a log file, so it can only say where.
func scannerHoldsALog(n *lab.Node) hungPod {
	pod := n.Pod("mystery")
	wait := n.HangCNI(pod, lab.CNIHang{})
	n.Create(pod)
	logs := fmt.Sprintf("/var/log/pods/%s_%s_%s/%s", pod.Namespace, pod.Name, pod.UID, lab.App)
	n.Mkdir(logs)
	scanner := n.HoldAt(lab.Runtime, logs)
	wait.Lift()
	return hungPod{
		pod: pod, code: "runtime-blocked", step: "StartContainer", says: "while opening the container's log",
		pid: n.PID(lab.Runtime), path: logs + "/0.log", lift: scanner.Lift,
	}
}

func ownershipWalkIsHeld(n *lab.Node) hungPod {
	volume := n.NewLocalVolume(2000)
	held := n.HoldAt(lab.Kubelet, n.InnermostFolders(volume.Path)[1])
	return hungPod{
		pod: n.Create(n.Pod("fsgroup", volume.WithFSGroup("data"))), code: "volume-ownership", step: "VolumeSetup",
		says: "every file of volume data", pid: n.PID(lab.Kubelet), lift: held.Lift,
	}
}

// pidOf waits for the process with exactly these arguments.
func pidOf(n *lab.Node, argv ...string) (pid int) {
	n.Eventually(fmt.Sprintf("%q runs", argv), func() error {
		for _, p := range n.Processes() {
			if slices.Equal(p.Argv, argv) {
				pid = p.PID
				return nil
			}
		}
		return os.ErrNotExist
	})
	return pid
}

// explainedBy checks one report against what must be said of the pod.
func (h hungPod) explainedBy(report lab.PodReport) error {
	if report.Step != h.step {
		return fmt.Errorf("%s is in %q, not %s: %+v", h.pod.Name, report.Step, h.step, report.Cause)
	}
	return h.namedBy(report.Cause)
}

func (h hungPod) namedBy(cause lab.Cause) error {
	names := func(has func(lab.Evidence) bool) bool { return slices.ContainsFunc(cause.Evidence, has) }
	if cause.Code != h.code || len(cause.Evidence) == 0 || cause.Advice == "" || !strings.Contains(cause.Summary, h.says) ||
		h.pid != 0 && !names(func(e lab.Evidence) bool { return e.PID == h.pid }) ||
		h.path != "" && !names(func(e lab.Evidence) bool { return e.Path == h.path }) {
		return fmt.Errorf("want %s, %q, PID %d and path %q; got %+v", h.code, h.says, h.pid, h.path, cause)
	}
	return nil
}

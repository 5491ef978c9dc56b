package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// The kubelet and the runtime are the two daemons that all pods wait for.
const (
	// A list is answered from memory, in milliseconds.
	runtimeSilentFor = 3 * time.Second
	// A kubelet lists every second.
	kubeletSilentFor = 15 * time.Second
)

// noteHalt rewrites the cause if the process is stopped or frozen, and reports whether it is.
func (c *Cause) noteHalt(p evidence.Process, who string) bool {
	switch {
	case p.Stopped:
		c.Summary = who + " is stopped by a signal or a debugger"
		c.OperatorAdvice, c.Command = resume(p.PID)
		c.Evidence = []Fact{{Text: p.Ref().String() + " is stopped", PID: p.PID}}
	case p.FrozenBy != "":
		c.Summary = who + " is frozen"
		c.OperatorAdvice, c.Command = thaw(p.FrozenBy)
		c.Evidence = []Fact{{Text: p.Ref().String() + " is frozen by " + p.FrozenBy, PID: p.PID, Path: p.FrozenBy}}
	default:
		return false
	}
	return true
}

// stalledDaemon is the cause for the runtime or the kubelet, if that is halted or silence says for how long it has done
// nothing. It shows the thread that has been longest in an uninterruptible sleep.
func stalledDaemon(cause Cause, who string, p evidence.Process, silence string) (Cause, bool) {
	cause.Advice = "ask the node's operator to look at the " + cause.Culprit
	halted := cause.noteHalt(p, who)
	if silence != "" {
		cause.Evidence = append(cause.Evidence, Fact{Text: silence, PID: p.PID})
	}
	if blocked := filter(p.Threads, func(t evidence.Thread) bool { return t.State == 'D' && t.Asleep >= hangsAfter }); len(blocked) > 0 && p.FrozenBy == "" {
		longest := slices.MaxFunc(blocked, func(a, b evidence.Thread) int { return cmp.Compare(a.Asleep, b.Asleep) })
		cause.Evidence = append(cause.Evidence, blockedFacts(longest, p.Ref())...)
	}
	return cause, halted || silence != ""
}

// proveRuntimeDown explains everything on a node whose runtime refuses connections. The kubelet makes such a node NotReady by itself.
func proveRuntimeDown(s evidence.Snapshot) (Cause, bool) {
	rt := s.Node.Runtime
	if rt.Down == "" {
		return Cause{}, false
	}
	cause := Cause{
		Summary:        "the container runtime is not running",
		Advice:         "ask the node's operator to start the runtime; containers that were running go on meanwhile",
		OperatorAdvice: "before you start the runtime, read its log to see why it ended",
		Command:        runtimeLog(s, ""),
		Evidence:       []Fact{{Text: rt.Socket + " takes no connections: " + safetext.Message(rt.Down), Path: rt.Socket}},
		Culprit:        "runtime",
	}
	if rt.Refuses {
		cause.Summary, cause.Advice = "the container runtime fails to list its containers", "ask the node's operator to look at the runtime"
		cause.OperatorAdvice = "it may still be starting, or hold more containers than one reply takes; read its log"
		cause.Evidence[0].Text = rt.Socket + " answers: " + safetext.Message(rt.Down)
	}
	return cause, true
}

// proveRuntimeStalled explains everything on a node whose runtime does not even list its containers.
func proveRuntimeStalled(s evidence.Snapshot) (Cause, bool) {
	p, silence := s.Node.Host.Runtime, ""
	if silent := s.Node.Runtime.Silent; silent >= starvedFor || silent >= runtimeSilentFor && !p.Runnable() {
		silence = "it has not answered a list call for " + safetext.Duration(silent)
	}
	return stalledDaemon(Cause{
		Summary:        "the container runtime does not answer",
		OperatorAdvice: "running containers survive a restart of the runtime; first have it dump its goroutines with SIGUSR1, and read its log",
		Command:        runtimeLog(s, ""), Culprit: "runtime",
	}, "the container runtime", p, silence)
}

// proveKubeletStalled explains a pod for which nothing is being done, on a node whose kubelet does nothing at all.
func proveKubeletStalled(s evidence.Snapshot) (Cause, bool) {
	if !s.Call.IsZero() || s.Step == step.InitContainer {
		return Cause{}, false
	}
	// A restart takes less, and a node with no pod waiting may have been stopped on purpose.
	if exited := s.Node.Kubelet.Exited; !exited.IsZero() && s.Node.Now.Sub(exited) >= kubeletSilentFor && s.Pod.UID != "" {
		return Cause{
			Summary:        "the kubelet is not running",
			Advice:         "ask the node's operator to start the kubelet; containers that were running go on meanwhile",
			OperatorAdvice: "before you start the kubelet, read its log to see why it ended",
			Command:        kubeletLog(s, ""), Culprit: "kubelet",
			Evidence: []Fact{{Text: "its process ended " + safetext.Duration(s.Node.Now.Sub(exited)) + " ago, and no other has begun"}},
		}, true
	}
	relist, silence := s.Node.Kubelet.LastRelist, ""
	// A kubelet that waits for a slow runtime is silent too.
	if silent := s.Node.Now.Sub(relist); !relist.IsZero() && silent >= kubeletSilentFor && s.Node.Runtime.Silent < runtimeSilentFor {
		silence = "it last listed the pods " + safetext.Duration(silent) + " ago, which it should do every second"
	}
	return stalledDaemon(Cause{
		Summary:        "the kubelet has stopped calling the runtime",
		OperatorAdvice: "running containers survive a restart of the kubelet; first read its log",
		Command:        kubeletLog(s, ""), Culprit: "kubelet",
	}, "the kubelet", s.Node.Host.Kubelet, silence)
}

// proveKubeletDisconnected explains a pod that waits for the kubelet to hear from the API server, or to write to it,
// while the kubelet's heartbeat stands still and crilens gets through.
func proveKubeletDisconnected(s evidence.Snapshot) (Cause, bool) {
	lease := s.Node.Lease
	if lease.Interval <= 0 || lease.Unrenewed < lease.Interval*3/2 || s.Node.APIStale || !kubeletAtWork(s.Node) {
		return Cause{}, false
	}
	var effect string
	_, disagree := proveStatusMismatch(s)
	switch {
	case unadmitted(s):
		effect = "it has not heard of the pod"
	case stopNotBegun(s) && s.NoCall() && s.Step == step.KubeletWait:
		effect = "it has not heard of the pod's deletion"
	case stopNotBegun(s), s.Deleting && s.Step.Is(step.Assumed) && s.API != nil && onlyObjectLeft(s):
		effect = "it cannot complete the pod's deletion"
	case disagree:
		effect = "it cannot update the pod's status"
	default:
		return Cause{}, false
	}
	return Cause{
		Summary: "the kubelet is not reaching the API server, so " + effect,
		Advice:  "ask the node's operator to check the kubelet's connection to the API server; a forced deletion would not stop the pod",
		OperatorAdvice: "search the kubelet's log for \"lease\", and check its certificate and any load balancer before the API server; " +
			"a restart of the kubelet connects anew, and running containers survive it. To see its last heartbeat",
		Command: command("kubectl", "-n", corev1.NamespaceNodeLease, "get", "lease", lease.Name, "-o", "jsonpath={.spec.renewTime}"),
		Evidence: []Fact{{PID: s.Node.Kubelet.PID, Text: fmt.Sprintf("the API server answers crilens, but the kubelet has not renewed the node's Lease for %s, which it should do every %s",
			safetext.Duration(lease.Unrenewed), safetext.Duration(lease.Interval))}},
		Culprit: "kubelet",
	}, true
}

// kubeletAtWork rules out the other reasons for a Lease to stand still: a kubelet that is gone, halted or still starting.
func kubeletAtWork(node *evidence.Node) bool {
	const relistLag, quickStart, slowStart = 5 * time.Second, time.Minute, 5 * time.Minute
	p, relist := node.Host.Kubelet, node.Kubelet.LastRelist
	switch {
	case p.Halted():
		return false
	case relist.IsZero():
		return p.PID != 0 && (node.Lease.Renewed.After(p.Started) || node.Now.Sub(p.Started) > slowStart)
	}
	return node.Now.Sub(relist) < relistLag && (node.Lease.Renewed.After(p.Started) || node.Now.Sub(p.Started) > quickStart)
}

// onlyObjectLeft reports whether all that remains of a deleted pod is for the kubelet to remove it from the API server.
func onlyObjectLeft(s evidence.Snapshot) bool {
	return s.Node.ListedAnew() && !s.InRuntime().Alive() && len(s.Volumes.Unreleased) == 0 && !evidence.HeldByFinalizer(s.API)
}

// systemdSilentFor is longer than a daemon-reload keeps systemd from answering on a busy node.
const systemdSilentFor = 4 * time.Second

// proveSystemdUnresponsive explains a pod whose cgroups cannot be made or removed. With the systemd cgroup driver, the
// kubelet and the OCI runtime ask systemd for that, over D-Bus.
func proveSystemdUnresponsive(s evidence.Snapshot) (Cause, bool) {
	cause, silent := silentSystemd(s.Node.Systemd)
	return cause, silent && (s.Pod == evidence.PodRef{} || needsCgroup(s))
}

// Systemd returns the cause, if systemd or the D-Bus daemon does not answer.
func Systemd(seen evidence.Systemd) (Cause, bool) {
	cause, silent := silentSystemd(seen)
	return cause.sanitize(), silent
}

func silentSystemd(seen evidence.Systemd) (Cause, bool) {
	daemon, who := seen.Manager, "systemd"
	if daemon.Silent < systemdSilentFor {
		daemon, who = seen.Bus, "the D-Bus daemon"
	}
	cause := Cause{
		Summary:        who + " does not answer",
		Advice:         "ask the node's operator to look at systemd; no pod can start or stop on this node meanwhile",
		OperatorAdvice: "systemctl will hang too, and a reboot may be the only way out; first read its last words",
		Command:        "journalctl --lines 50 --no-pager _PID=" + strconv.Itoa(max(daemon.PID, 1)),
		Culprit:        "systemd",
	}
	cause.noteHalt(daemon.Process, who)
	cause.Summary += ", so no cgroup can be made or removed"
	text := fmt.Sprintf("a connection to %s has had no answer for %s", daemon.Socket, safetext.Duration(daemon.Silent))
	cause.Evidence = append(cause.Evidence, Fact{Text: text, PID: daemon.PID, Path: daemon.Socket})
	return cause, daemon.Silent >= systemdSilentFor
}

// needsCgroup reports whether the step cannot end until a cgroup is made or removed.
func needsCgroup(s evidence.Snapshot) bool {
	runs := func(role evidence.Role) bool {
		return slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
			return p.Role == role && s.Concerns(p.ContainerID) && (role != evidence.InContainer || s.ContainerName(p.ContainerID) != "")
		})
	}
	switch pod := s.InRuntime(); {
	case s.SkipCostlyCollectors || s.Host.At.IsZero() && s.Step != "":
		return false // its processes were not read
	case s.Step.Is(step.Assumed) && !s.Deleting && len(pod.Sandboxes) == 0:
		// The kubelet makes the pod's cgroup before its directory.
		return s.Volumes.Began.IsZero() || runs(evidence.AsOCIRuntime)
	case s.Step.Is(step.Assumed) && s.Deleting && !pod.Alive():
		return len(s.Volumes.Unreleased) == 0 && (s.API == nil || !evidence.HeldByFinalizer(s.API))
	case s.Stopping() || s.Step == step.InitContainer:
		// The runtime takes a container for running until the OCI runtime has removed its cgroup, and keeps trying that.
		return !runs(evidence.InContainer)
	}
	return s.MayBeIn(step.RunPodSandbox, step.StartContainer, s.Node.Runtime.Profile().CreatesIn) && runs(evidence.AsOCIRuntime)
}

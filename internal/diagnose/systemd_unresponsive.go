package diagnose

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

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
	return s.MayBeIn(step.RunPodSandbox, step.StartContainer) && runs(evidence.AsOCIRuntime)
}

package diagnose

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// A root is a process, or a thread of the runtime or the kubelet, that the step waits for.
type root struct {
	// who names it to the pod's users, and step is the one in which it is waited for, if that can be told.
	who     string
	step    step.Name
	process evidence.Process
	path    waitfor.Path
}

// roots returns each with the path of its wait.
func roots(s evidence.Snapshot) (all []root) {
	for _, b := range s.Host.Blocked {
		if at, awaited := blockedStep(s, b); awaited {
			all = append(all, root{who: "the " + string(b.Role), step: at, path: threadPath(s, b.Thread)})
		}
	}
	for _, p := range s.Host.Processes {
		who := string(p.Role) + " " + p.Name
		if p.Role == evidence.InContainer {
			who = p.Name + " in " + containerOf(s, p)
		}
		// A shim waits for all of the pod's containers, and a hook for its descendants only through its own process.
		if at, awaited := processStep(s, p); awaited && p.Role != evidence.AsShim && (p.Head || s.Stopping()) {
			all = append(all, root{who, at, p, pathFrom(s, p)})
		}
	}
	for _, shim := range s.Host.Shims {
		if path := pathFrom(s, shim.Process); needsRuntime(s) && s.Pod.UID != "" && path.Index(waitfor.Mount) == 1 {
			all = append(all, root{who: "the pod's shim", path: path})
		}
	}
	return all
}

func threadPath(s evidence.Snapshot, t evidence.Thread) waitfor.Path {
	return onward(s, nil, waitfor.Edge{To: t.Key()}, waitfor.Node{})
}

// proveMountBlocked explains a step whose wait leads to a filesystem that is frozen, whose device is suspended, or whose
// server is gone.
func proveMountBlocked(s evidence.Snapshot) (Cause, bool) { return blockedOn(s, roots(s)) }

// runtimeDatabase matches the files of containerd's metadata and snapshot stores, wherever its root is.
var runtimeDatabase = regexp.MustCompile(`/io\.containerd\.(metadata|snapshotter)\.v1\.[^/]+/(meta\.db|metadata\.db|snapshots/new-\d+)$`)

// proveDatabaseBlocked explains the calls of all pods by one thread of the runtime: it is blocked within a transaction,
// and there is only one at a time.
func proveDatabaseBlocked(s evidence.Snapshot) (Cause, bool) {
	if s.Pod != (evidence.PodRef{}) && (s.NoCall() && s.Abandoned.IsZero() || !s.MayBeIn(step.RunPodSandbox, step.PullImage,
		step.CreateContainer, step.StartContainer, step.StopContainer, step.StopPodSandbox, step.RemoveContainer, step.RemovePodSandbox)) {
		return Cause{}, false
	}
	var writers []root
	for _, t := range s.Node.Host.Runtime.Threads {
		if runtimeDatabase.MatchString(t.File) {
			writers = append(writers, root{who: "the runtime's database", path: threadPath(s, t)})
		}
	}
	cause, blocked := blockedOn(s, writers)
	cause.Step = "" // it holds up every call alike
	return cause, blocked
}

// blockedOn explains the first of the roots whose path is proven to lead to a mount.
func blockedOn(s evidence.Snapshot, roots []root) (Cause, bool) {
	for _, r := range roots {
		if at := r.path.Index(waitfor.Mount); at >= 0 && r.path[:at].Proven() {
			return Cause{
				Summary: r.who + " " + condition(s, r.path),
				Advice:  "ask the node's operator to revive that filesystem; a retry on this node blocks in the same way",
				Step:    cmp.Or(r.step, s.Step), Since: s.Node.Now.Add(-r.path[at-1].For).Truncate(time.Millisecond),
			}.along(s, r.path), true
		}
	}
	return Cause{}, false
}

// filesystem words the mount with which a path goes on, as the pod's volume if the waiter has it as one.
func filesystem(s evidence.Snapshot, waiters, path waitfor.Path) string {
	what := "a filesystem (" + path[0].Detail + ") that does not answer"
	if path.End().State == waitfor.Suspended {
		what = "a filesystem whose device is suspended"
	} else if path[0].State == waitfor.Frozen {
		what = "a frozen filesystem"
	}
	waiter := waiters.End()
	thread, _ := find(s.Host.Blocked, func(b evidence.BlockedThread) bool { return b.Key() == waiter.To })
	volume, longest := thread.Volume, 0
	for _, m := range evidence.SpecOf(s.API, s.ContainerName(waiter.Owner.ContainerID)).VolumeMounts {
		if at := filepath.Clean(m.MountPath); len(at) > longest && strings.HasPrefix(waiter.File+"/", at+"/") && waiter.Owner.UID == s.Pod.UID {
			volume, longest = m.Name, len(at)
		}
	}
	if volume != "" {
		return "volume " + volume + ", " + what
	}
	return what
}

// mountRemedy is the advice for a path that begins with a mount.
func mountRemedy(s evidence.Snapshot, path waitfor.Path) (advice, cmd string) {
	const goesOn = ", or the node's connection to it, and the pod goes on; this lists the mounts without touching them"
	const listMounts = "grep -E ' (nfs4?|cifs|smb3|ceph|9p|fuse[^ ]*) ' /proc/mounts"
	m, end := path[0], path.End()
	where, frozen := cmp.Or(m.Name, "the filesystem"), m.State == waitfor.Frozen
	switch minor, anonymous := strings.CutPrefix(m.To.ID, "0:"); {
	// Suspending a device also freezes its filesystem, but to thaw that would hang for good.
	case end.State == waitfor.Suspended:
		return "find what suspended the device, such as a snapshot or a resize, then resume it", command("dmsetup", "resume", end.Name)
	case frozen && m.Name != "":
		return "find what froze " + where + ", such as a snapshot or a backup, then thaw it", command("fsfreeze", "--unfreeze", m.Name)
	case frozen && len(s.Node.Host.Suspended) > 0:
		return "do not run fsfreeze, which hangs on a suspended device; see whether it is on one", "dmsetup info --columns"
	case frozen:
		return "find what froze the filesystem, such as a snapshot or a backup, then thaw it; there is no command, as its mount point is not known", ""
	case end.To.Kind == waitfor.Peer && end.Name != "" && end.State.Fault():
		return "bring back the server at " + end.Name + goesOn, listMounts
	case m.Detail == "FUSE" && anonymous:
		return "restart the daemon behind " + where + ", or fail all its calls, which loses what it has not written", write("1", "/sys/fs/fuse/connections/"+minor+"/abort")
	}
	return "bring back the server of " + where + goesOn, listMounts
}

// proveCgroupFrozen explains a step whose wait leads to a frozen process. A frozen task handles no signal, and under
// cgroup v1 does not even die of SIGKILL.
func proveCgroupFrozen(s evidence.Snapshot) (found Cause, frozen bool) {
	for _, r := range roots(s) {
		end := r.path.End()
		if end.To.Kind != waitfor.Cgroup || !r.path.Proven() {
			continue
		}
		cause := Cause{Summary: r.who + " " + condition(s, r.path), Advice: "ask the node's operator to thaw the cgroup", Step: r.step}
		switch {
		case slices.ContainsFunc(r.path[:len(r.path)-1], func(h waitfor.Hop) bool { return h.To.Kind != waitfor.Process }):
		case r.process.Role == evidence.AsOCIRuntime:
			cause.Summary = "the OCI runtime has entered a frozen cgroup"
		case r.process.Role != evidence.InContainer:
		case !s.Stopping():
			cause.Summary = containerOf(s, r.process) + " is frozen"
		case cgroupV1(end.Name):
			cause.Summary = containerOf(s, r.process) + " is frozen and cannot be stopped"
		default:
			cause.Summary = containerOf(s, r.process) + " is frozen and cannot act on SIGTERM"
		}
		// The sandbox freezes along with the containers, but is stopped after them.
		if found, frozen = cause.along(s, r.path), true; r.process.Role != evidence.InContainer || s.ContainerName(r.process.ContainerID) != "" {
			break
		}
	}
	return found, frozen
}

func cgroupV1(control string) bool { return filepath.Base(control) == "freezer.state" }

package diagnose

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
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
			path := pathFrom(s, p)
			// mount only runs the filesystem's own program, such as mount.nfs, whose name says more.
			beyond := slices.IndexFunc(path, func(h waitfor.Hop) bool { return h.To.Kind != waitfor.Process })
			if p.Role == evidence.AsMounter && beyond > 0 && path[beyond].To.Kind == waitfor.Mount {
				who = string(p.Role) + " " + path[beyond-1].Name
			}
			all = append(all, root{who, at, p, path})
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
var runtimeDatabase = lazy.Regexp(`/io\.containerd\.(metadata|snapshotter)\.v1\.[^/]+/(meta\.db|metadata\.db|snapshots/new-\d+)$`)

// proveDatabaseBlocked explains the calls of all pods by one thread of the runtime: it is blocked within a transaction,
// and there is only one at a time.
func proveDatabaseBlocked(s evidence.Snapshot) (Cause, bool) {
	if s.Pod != (evidence.PodRef{}) && (s.NoCall() && s.Abandoned.IsZero() || !s.MayBeIn(step.RunPodSandbox, step.PullImage,
		step.CreateContainer, step.StartContainer, step.StopContainer, step.StopPodSandbox, step.RemoveContainer, step.RemovePodSandbox)) {
		return Cause{}, false
	}
	var writers []root
	for _, t := range s.Node.Host.Runtime.Threads {
		if runtimeDatabase().MatchString(t.File) {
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

// hungProgram finds a program of that role for which the step waits, and which stands still. The cause has no words for
// the pod's users yet.
func hungProgram(s evidence.Snapshot, role evidence.Role) (cause Cause, head evidence.Process, found bool) {
	for _, tree := range s.Host.Trees(role) {
		at, awaited := processStep(s, tree[0])
		if !awaited || !standsStill(s, tree...) {
			continue
		}
		path, then := pathFrom(s, tree[0]), "the call fails and the kubelet tries again"
		if at == step.StartContainer && s.API != nil && !evidence.Restarts(s.API, cmp.Or(s.ContainerName(tree[0].ContainerID), s.Container), exitStartError) {
			then = "the container fails for good, as its restartPolicy is Never"
		}
		return Cause{
			OperatorAdvice: fmt.Sprintf("find out what process %d waits for; if you end it, %s", lastPID(path), then),
			Command:        showPIDs(pidsOn(path)...), Step: at, Since: tree[0].Started,
		}, tree[0], true
	}
	return cause, head, false
}

// proveCNIHung explains a sandbox that waits for its network. The runtime reads a plugin's output to the end, so a child
// that outlives the plugin holds up the call just as well, even after the call was cancelled.
func proveCNIHung(s evidence.Snapshot) (Cause, bool) {
	cause, head, hangs := hungProgram(s, evidence.AsCNIPlugin)
	if !hangs {
		return cause, false
	}
	path := pathFrom(s, head)
	cause.Summary = fmt.Sprintf("CNI plugin %s (%s) %s", head.Name, head.Verb, waitOf(s, path))
	cause.Advice = "ask the node's operator to check the network plugin; the pod's spec is not at fault"
	cause.Part = "CNI plugin " + safetext.Name(cmp.Or(head.Plugin, head.Name))
	cause.Culprit, cause.Step = cause.Part, step.RunPodSandbox
	// A DEL also cleans up after a failed ADD, within RunPodSandbox.
	if head.Verb == "DEL" && (s.Deleting || len(s.InRuntime().Sandboxes) > 0) {
		cause.Step = step.StopPodSandbox
	}
	if head.Orphan {
		cause.Summary = fmt.Sprintf("%s, left behind by CNI plugin %s (%s), %s", head.Name, cmp.Or(head.Plugin, "(name unknown)"), head.Verb, waitOf(s, path))
		cause.Part = strings.TrimSpace("CNI plugin " + safetext.Name(head.Plugin))
		cause.Evidence = []Fact{{Text: fmt.Sprintf("the plugin is gone, but the runtime still reads the output of %s", head.Ref()), PID: head.PID}}
	}
	return cause.along(s, path), true
}

// proveOCIRuntimeHung explains a call that waits for runc, for a stand-in, or for an OCI hook that one of them runs.
func proveOCIRuntimeHung(s evidence.Snapshot) (Cause, bool) {
	cause, head, hangs := hungProgram(s, evidence.AsOCIRuntime)
	if !hangs {
		return cause, false
	}
	path := pathFrom(s, head)
	cause.Summary = fmt.Sprintf("OCI runtime %s %s", withDetail(head.Name, head.Verb), waitOf(s, path))
	cause.Advice, cause.Culprit = "ask the node's operator to check the OCI runtime and its hooks", "oci:"+head.Name+">"+path.End().Name
	return cause.along(s, path), true
}

func waitsForOCI(s evidence.Snapshot, p evidence.Process) bool {
	if p.Verb == "" {
		// A wrapper that replaced itself looks like a daemon that a hook left behind, but for when it began.
		return !s.Call.IsZero() && p.Started.After(s.Since) && s.MayBeIn(step.RunPodSandbox, step.StartContainer, s.Node.Runtime.Profile().CreatesIn)
	}
	blocksShim := slices.ContainsFunc(s.Host.Shims, func(shim evidence.Shim) bool {
		return shim.Runs.PID == p.PID && shim.Unanswered == "Connect" && shim.Silent >= hangsAfter
	})
	return blocksShim || s.MayBeIn(step.KubeletWait) || s.Concerns(p.ContainerID) || s.ContainerName(p.ContainerID) == ""
}

func ociStep(s evidence.Snapshot, p evidence.Process) step.Name {
	switch p.Verb {
	case "create", "start":
		for _, sandbox := range s.InRuntime().Sandboxes {
			if sandbox.Ready && sandbox.ID != p.ContainerID {
				if p.Verb == "create" {
					return s.Node.Runtime.Profile().CreatesIn
				}
				return step.StartContainer
			}
		}
		return step.RunPodSandbox
	case "kill", "delete":
		return stopStep(s, p)
	}
	return ""
}

// proveShimUnresponsive explains a call that has to pass through a shim that does not answer. That includes the calls
// for the whole node's statistics, which ask every shim and wait for the last.
func proveShimUnresponsive(s evidence.Snapshot) (Cause, bool) {
	wholeNode := s.Pod == evidence.PodRef{}
	if !needsRuntime(s) || wholeNode && !s.AsksEveryShim() {
		return Cause{}, false
	}
	silent := filter(s.Host.Shims, func(shim evidence.Shim) bool { return unresponsive(s, shim) })
	if len(silent) == 0 {
		return Cause{}, false
	}
	// A shim that is at fault itself comes before one that waits for runc.
	slices.SortStableFunc(silent, func(a, b evidence.Shim) int { return cmp.Compare(min(a.Runs.PID, 1), min(b.Runs.PID, 1)) })
	shim := silent[0]
	p := shim.Process
	whose := "the pod's shim"
	if wholeNode {
		whose = "the shim of pod " + shim.Pod.String()
	}
	cause := Cause{
		Summary:        whose + " does not answer",
		Advice:         "ask the node's operator to resume or end the shim; deleting the pod by force leaves its containers running",
		OperatorAdvice: "save the output of explain --verbose, then end the shim, which kills the pod's containers and loses what they have not saved",
		Command:        fmt.Sprintf("kill -KILL %d", p.PID),
		Culprit:        fmt.Sprintf("shim:%d", p.PID),
	}
	switch {
	case cause.noteHalt(p, whose):
	case slices.ContainsFunc(p.Threads, waitsForDisk):
		// It holds the task's lock while it unmounts the root filesystem, which syncs the disk.
		if _, saturated := proveDiskSaturated(s); saturated {
			return Cause{}, false
		}
		cause.Summary, cause.Advice = whose+" is waiting for the node's disk", "ask the node's operator to find what is loading the disk"
		cause.OperatorAdvice, cause.Command = "ending the shim does not help; see which processes have written most", heavyWriters
	case shim.Runs.PID != 0:
		cause.Summary, cause.OperatorAdvice, cause.Command = whose+" is waiting for "+shim.Runs.Name, "see why", command("crilens", "explain", shim.Pod.String())
	default:
		cause.Traits = Hang
	}
	if cause.Evidence = []Fact{shimFact(shim)}; wholeNode {
		cause.Summary += "; this holds up the statistics of all pods"
		for _, other := range silent[1:] {
			cause.Evidence = append(cause.Evidence, Fact{Text: "the shim of pod " + other.Pod.String() + " does not answer either", PID: other.Process.PID})
		}
	}
	if path := pathFrom(s, p); len(path) > 1 && path[1].To.Kind != waitfor.Process && path[1].To.Kind != waitfor.Cgroup && path.Proven() {
		cause.Summary += itsCondition(s, path)
		cause = cause.along(s, path)
	}
	if s.Stopping() {
		cause.Step = step.StopPodSandbox
		if s.InRuntime().Running() > 0 {
			cause.Step = step.StopContainer
		}
	}
	return cause, true
}

func unresponsive(s evidence.Snapshot, shim evidence.Shim) bool {
	p := shim.Process
	if p.Halted() {
		return true
	}
	if shim.Silent < hangsAfter || p.Runnable() && shim.Silent < starvedFor {
		return false
	}
	if shim.Unanswered == "State" && len(s.Busy.Holders) > 0 {
		return false // it holds the task's lock for the seconds in which it retries an unmount
	}
	// While runc runs, a shim holds the task's lock, which State needs. That of containerd 1.6 also holds its own during
	// a create, and then answers nothing. For the pod that is runc's fault, and statistics need only the shim's lock.
	if s.Pod == (evidence.PodRef{}) {
		return shim.Unanswered != "State"
	}
	return shim.Runs.PID == 0
}

// proveProcessUnkillable explains a container that was killed, yet whose process sleeps on in the kernel.
func proveProcessUnkillable(s evidence.Snapshot) (Cause, bool) {
	// Descendants first: a container's PID 1 waits for all the others.
	for _, p := range slices.Backward(s.Host.Processes) {
		if p.Role != evidence.InContainer || p.Dying < hangsAfter || !s.Awaits(p) {
			continue
		}
		t, asleep := find(p.Threads, func(t evidence.Thread) bool { return t.Asleep >= hangsAfter && t.State != 'Z' })
		if !asleep {
			continue // it is getting on, as when it frees a lot of memory
		}
		path := pathFrom(s, p)
		unreaped := len(path) > 2 && t.In("zap_pid_ns_processes")
		if !unreaped && t.In("zap_pid_ns_processes") && slices.ContainsFunc(s.Host.Processes, func(other evidence.Process) bool {
			return other.Role == evidence.InContainer && other.ContainerID == p.ContainerID && other.PID != p.PID && other.Runnable()
		}) {
			continue // it waits for one that is getting on
		}
		cause := Cause{
			Summary:        fmt.Sprintf("%s in %s was killed but is stuck in the kernel", p.Name, containerOf(s, p)),
			Advice:         "ask the node's operator; no signal helps, and deleting the pod by force leaves the process behind",
			OperatorAdvice: "if the device or driver in the kernel stack does not recover, drain and reboot the node; first read the kernel's log",
			Command:        "dmesg | tail -n 50",
			Evidence: []Fact{
				{Text: fmt.Sprintf("%s is still there %s after it was killed or began to exit", p.Ref(), safetext.Duration(p.Dying)), PID: p.PID},
				stackFact(t, p.PID),
			},
			Step: stopStep(s, p),
		}
		for _, name := range s.Node.Host.Suspended {
			cause.Evidence = append(cause.Evidence, Fact{Text: "device-mapper device " + name + " is suspended"})
		}
		if unreaped {
			cause.Evidence = cause.Evidence[:1]
			cause = cause.along(s, path)
			cause.Summary = containerOf(s, p) + " cannot end until a process outside it collects a dead child"
			cause.Advice = "ask the node's operator to end that process, which is often a debugging tool"
			cause.OperatorAdvice = fmt.Sprintf("resume or end process %d, and the container ends at once; first see what it is", path[2].PID)
			cause.Command = showPIDs(path[2].PID)
		}
		return cause, true
	}
	return killMissed(s)
}

// killMissed explains a process that never got SIGKILL: where a container has no PID namespace of its own, the OCI
// runtime kills whatever is in its cgroup.
func killMissed(s evidence.Snapshot) (Cause, bool) {
	if !s.Stopping() || s.Call.IsZero() || s.Node.Now.Sub(s.Call) < s.Granted+hangsAfter {
		return Cause{}, false
	}
	for _, p := range s.Host.Processes {
		if p.Strayed && !p.NamespaceInit && p.Dying == 0 && s.Awaits(p) {
			return Cause{
				Summary:        fmt.Sprintf("%s in %s is outside its cgroup, where the OCI runtime looks for what to kill", p.Name, containerOf(s, p)),
				Advice:         "ask the node's operator to kill that process; deleting the pod by force leaves it behind",
				OperatorAdvice: fmt.Sprintf("end process %d with SIGKILL, and the stop goes on; first see where it was moved to", p.PID),
				Command:        fmt.Sprintf("cat /proc/%d/cgroup", p.PID),
				Evidence:       []Fact{{Text: fmt.Sprintf("the shim has %s as the main process, and it is in no container's cgroup", p.Ref()), PID: p.PID}},
				Step:           stopStep(s, p),
			}, true
		}
	}
	return Cause{}, false
}

// manyFiles is how many different files the samples must have caught; they catch a small share of those visited.
const manyFiles = 8

// proveRuntimeFileWalk explains a call in which the runtime visits every file of a volume: to copy what the image has
// there, to relabel it for SELinux, or to delete it.
func proveRuntimeFileWalk(s evidence.Snapshot) (Cause, bool) {
	w := s.Host.Walk
	if w == nil || w.Files < manyFiles || s.Node.Now.Sub(w.Since) < hangsAfter/2 ||
		!s.MayBeIn(step.CreateContainer, step.StartContainer, step.RemoveContainer, step.RemovePodSandbox) {
		return Cause{}, false
	}
	cause := Cause{Evidence: []Fact{walkFact(*w)}, Step: step.CreateContainer, Since: w.Since}
	switch {
	case w.Volume != "":
		cause.Summary = "the runtime is going through every file of volume " + w.Volume + ", as it does to relabel it for SELinux"
		cause.Advice = "wait, as no command speeds it up; to skip this next time, have the volume mounted with its label (seLinuxChangePolicy: MountOption)"
	case s.Step == step.RemoveContainer || s.Step == step.RemovePodSandbox:
		cause.Summary = "the runtime is deleting the many files of a VOLUME that the image declares"
		cause.Advice = "wait, as no command speeds it up; to skip this next time, mount a volume of the pod at that path"
		cause.Step = s.Step
	default:
		cause.Summary = "the runtime is copying the many files of a VOLUME that the image declares"
		cause.Advice = "wait, as no command speeds it up; to skip this next time, drop VOLUME from the image or mount a volume of the pod at that path"
	}
	return cause, true
}

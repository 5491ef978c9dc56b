package diagnose

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// proveNodeExhausted needs a resource that is measured as used up, and a step that is held up for want of it.
func proveNodeExhausted(s evidence.Snapshot) (Cause, bool) {
	f := s.Failure
	switch {
	case s.Step == "":
		return nodeLacks(s)
	case f.Outcome == step.Error && (s.Step == f.Step && !outlivesFailure(s) || afterFailure(s, longestBackOff)):
		if cause, ok := lacks(s, f.Step, string(f.Step)+" fails", func(r evidence.Resource) bool { return f.HintsAt(r.Kind) }); ok {
			cause.Evidence = append(cause.Evidence, failureFact(s))
			return cause, true
		}
	case f.Error == "":
		// Only the pod's status tells of these failures.
		if reason, ok := waitingFor(s, "ErrImagePull", "ImagePullBackOff"); ok && !awaitsPull(s) {
			return lacks(s, step.PullImage, "no image can be pulled ("+reason+")", onFilesystem)
		}
		if reason, ok := waitingFor(s, "CreateContainerError"); ok {
			return lacks(s, step.CreateContainer, "no container can be made ("+reason+")", onFilesystem)
		}
	}
	return exitNotRecorded(s)
}

// exitNotRecorded explains a stop that gives no error: containerd tries to write down the exit until it can.
func exitNotRecorded(s evidence.Snapshot) (Cause, bool) {
	if !s.Stopping() || s.Age() < hangsAfter || s.Host.At.IsZero() || s.Host.Omitted > 0 || s.Node.Host.Blind != "" {
		return Cause{}, false
	}
	for _, c := range s.InRuntime().Containers {
		if c.State != evidence.Running || !s.Concerns(c.ID) || slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
			return p.Role == evidence.InContainer && p.ContainerID == c.ID
		}) {
			continue
		}
		cause, ok := lacks(s, step.StopContainer, "container "+c.Name+" has exited, but the runtime cannot record that", func(r evidence.Resource) bool {
			return slices.Contains(r.Scopes, evidence.RuntimeRoot)
		})
		cause.Step = step.StopContainer
		cause.Evidence = append(cause.Evidence, Fact{Text: "the runtime lists container " + c.Name + " as running, but it has no process"})
		return cause, ok
	}
	return Cause{}, false
}

// proveExhaustedBeforeSandbox has no error to go by, and so yields to whatever else the pod is seen to wait for.
func proveExhaustedBeforeSandbox(s evidence.Snapshot) (Cause, bool) {
	// Where the call is hidden, this cause gives the wait its name, and must hold under that name too.
	inferred := s.Step.Is(step.Assumed) || s.Step == step.RunPodSandbox && s.MayHide(s.Step)
	if !s.LacksSandbox() || !inferred || s.Failure.Error != "" || s.Age() < ProvenWithin {
		return Cause{}, false
	}
	always := func(evidence.Resource) bool { return true }
	if cause, ok := lacks(s, step.VolumeSetup, "the kubelet cannot make the pod's directories", always); ok || !s.MayHide(step.RunPodSandbox) {
		return cause, ok
	}
	cause, ok := lacks(s, step.RunPodSandbox, "no sandbox can be made", always)
	cause.Step = step.RunPodSandbox
	return cause, ok
}

// lacks blames the first resource that is used up, that the step needs, and that fits what else is known.
func lacks(s evidence.Snapshot, name step.Name, effect string, fits func(evidence.Resource) bool) (Cause, bool) {
	for _, r := range s.Node.Resources {
		if usedUp(r) && needs(s, name, r) && fits(r) {
			cause := shortageOf(s, r)
			cause.Summary = effect + ": " + cause.Summary
			return cause, true
		}
	}
	return Cause{}, false
}

// nodeLacks tells of all that is used up, and advises on the first.
func nodeLacks(s evidence.Snapshot) (Cause, bool) {
	var all Cause
	for _, r := range s.Node.Resources {
		if !usedUp(r) {
			continue
		}
		if cause := shortageOf(s, r); all.Summary == "" {
			all = cause
		} else {
			all.Summary, all.Evidence = all.Summary+"; "+cause.Summary, append(all.Evidence, cause.Evidence...)
		}
	}
	return all, all.Summary != ""
}

// usedUp allows for the little that a failed attempt gives back.
func usedUp(r evidence.Resource) bool {
	left := r.Total - r.Used
	switch r.Kind {
	case evidence.Space:
		// Root may use the reserve, but for the 2%, up to 16 MiB, that ext4 keeps even from root.
		return left-r.Reserved <= min(1<<20, r.Total/100) && left <= min(32<<20, r.Total/40)
	case evidence.Inodes, evidence.PIDs, evidence.Descriptors:
		return left < 16
	case evidence.InotifyInstances, evidence.InotifyWatches:
		return left < 2
	}
	return left <= 0
}

func onFilesystem(r evidence.Resource) bool {
	return r.Kind == evidence.Space || r.Kind == evidence.Inodes
}

// writesTo has the filesystems that each step cannot do without.
var writesTo = map[step.Name][]evidence.Scope{
	step.VolumeSetup:      {evidence.KubeletRoot},
	step.RunPodSandbox:    {evidence.RuntimeRoot, evidence.RuntimeState},
	step.PullImage:        {evidence.RuntimeRoot},
	step.CreateContainer:  {evidence.RuntimeRoot, evidence.RuntimeState},
	step.StartContainer:   {evidence.RuntimeRoot, evidence.RuntimeState, evidence.PodLogs},
	step.StopContainer:    {evidence.RuntimeRoot, evidence.RuntimeState},
	step.StopPodSandbox:   {evidence.RuntimeRoot, evidence.RuntimeState},
	step.RemoveContainer:  {evidence.RuntimeRoot},
	step.RemovePodSandbox: {evidence.RuntimeRoot},
}

func needs(s evidence.Snapshot, name step.Name, r evidence.Resource) bool {
	startsTask := name == step.RunPodSandbox || name == step.StartContainer
	switch {
	case onFilesystem(r):
		return slices.ContainsFunc(writesTo[name], func(scope evidence.Scope) bool { return slices.Contains(r.Scopes, scope) })
	case r.Kind == evidence.Addresses:
		return name == step.RunPodSandbox && (s.API == nil || !s.API.Spec.HostNetwork)
	case r.Kind == evidence.InotifyInstances, r.Kind == evidence.InotifyWatches, r.Scopes[0] == evidence.OfPods:
		return startsTask
	case r.Kind == evidence.PIDs:
		return startsTask || name.Is(step.Stops) && !name.Is(step.Hook)
	}
	return name.Is(step.Starts|step.Stops|step.Removes) && !name.Is(step.Hook)
}

const (
	// leaseSettles is longer than the 4 minutes that the kubelet gives a sandbox, which the runtime lists only once it is made.
	leaseSettles = 5 * time.Minute
	// maxLeasesNamed keeps a command within a message's length.
	maxLeasesNamed = 50
)

// shortageOf says that a resource is used up, and what to do.
func shortageOf(s evidence.Snapshot, r evidence.Resource) Cause {
	cause := Cause{
		Summary:  fmt.Sprintf("the node has no %s left%s (%s)", r.Kind, when(r.Scopes[0] != evidence.OfNode, " for "+string(r.Scopes[0])), usedOfTotal(r)),
		Advice:   fmt.Sprintf("ask the node's operator to free some %s, or run the pod on another node", r.Kind),
		Evidence: resourceFacts([]evidence.Resource{r}),
		Culprit:  string(r.Kind) + " " + r.Path,
	}
	const largest = " | sort -rn | head -n 20"
	switch r.Kind {
	case evidence.Space:
		cause.OperatorAdvice = "free space on " + r.Path + " or enlarge it, but remove none of the runtime's or the kubelet's files by hand; see what takes most, in MiB"
		cause.Command = command("du", "-xm", "-d", "4", r.Path) + largest
	case evidence.Inodes:
		cause.OperatorAdvice = "remove files that have piled up on " + r.Path + ", or give it more inodes; see which directories have most"
		cause.Command = command("du", "-xS", "--inodes", r.Path) + largest
	case evidence.PIDs:
		cause.OperatorAdvice = "stop what leaks processes or threads, or raise " + r.Path + "; the kubelet's podPidsLimit keeps one pod from taking all. Count the threads of each program"
		cause.Command = "ps -eLo comm= | sort | uniq -c" + largest
	case evidence.Descriptors:
		cause.OperatorAdvice = "stop what leaks descriptors, or raise " + r.Path + "; count those of each process"
		cause.Command = "find /proc/[0-9]*/fd -type l 2>/dev/null | cut -d/ -f3 | uniq -c" + largest
		if r.Scopes[0] == evidence.OfRuntime {
			cause.OperatorAdvice = "raise LimitNOFILE in the runtime's unit and restart it, which also frees what it has leaked; first see what it has open"
			cause.Command = command("ls", "-l", path.Dir(r.Path)+"/fd")
		}
	case evidence.InotifyInstances, evidence.InotifyWatches:
		cause.OperatorAdvice = "stop what leaks them, or double the limit until the next boot, and keep that in /etc/sysctl.d"
		cause.Command = write(fmt.Sprint(2*r.Total), r.Path)
	case evidence.Addresses:
		cause.adviseOnLeases(s, r)
	}
	return cause
}

func (c *Cause) adviseOnLeases(s evidence.Snapshot, r evidence.Resource) {
	var dead []string
	for _, lease := range r.Unlisted {
		if s.Node.Now.Sub(lease.Since) > leaseSettles {
			dead = append(dead, fmt.Sprintf("%.12s", lease.SandboxID))
		}
	}
	if len(dead) == 0 {
		c.OperatorAdvice = "no lease is known to be stale, so move pods away, and keep the kubelet's maxPods within the range or widen that; see when each was taken"
		c.Command = command("ls", "-ltr", r.Path)
		return
	}
	c.Summary += fmt.Sprintf("; %d of the leases belong to no sandbox", len(dead))
	named := dead[:min(len(dead), maxLeasesNamed)]
	c.OperatorAdvice = fmt.Sprintf("remove the stale leases, each a file named after its address; if something still answers there, two pods would share it. List %d of them", len(named))
	// By owner and not by address, so that it never lists a lease that has been given out again.
	c.Command = command("grep", "-rlE", "^("+strings.Join(named, "|")+")", r.Path)
}

func usedOfTotal(r evidence.Resource) string {
	if r.Kind == evidence.Space {
		return safetext.Bytes(r.Used) + " of " + safetext.Bytes(r.Total) + " used"
	}
	return fmt.Sprintf("%d of %d used", r.Used, r.Total)
}

func resourceFacts(resources []evidence.Resource) (facts []Fact) {
	for _, r := range resources {
		where := "under the limit in " + r.Path
		if onFilesystem(r) {
			where = "on " + r.Path
		} else if r.Kind == evidence.Addresses {
			where = "of " + r.Range + ", by host-local's leases in " + r.Path
		}
		facts = append(facts, Fact{Text: fmt.Sprintf("%s %s: %s", r.Kind, where, usedOfTotal(r)), Path: r.Path})
		if top := r.Top; top.Pod.Name != "" {
			facts = append(facts, Fact{Text: fmt.Sprintf("of the pods, %s has most %s: %d", top.Pod, r.Kind, top.Used)})
		} else if top.Used > 0 {
			facts = append(facts, Fact{Text: fmt.Sprintf("%s has most %s: %d", top.Process, r.Kind, top.Used), PID: top.Process.PID})
		}
	}
	return facts
}

// saturatedAt is the I/O pressure, in percent, from which the disk rather than the work sets the pace.
const saturatedAt = 40

// proveDiskSaturated needs pressure, and a thread of the runtime or the pod's shim caught waiting for the disk: pressure
// alone may come from a volume that the step has nothing to do with.
func proveDiskSaturated(s evidence.Snapshot) (Cause, bool) {
	pressure := s.Node.Host.Pressure
	if pressure == nil || pressure.Runtime < saturatedAt {
		return Cause{}, false
	}
	// With no step at all, or a node-wide call, the question is about the node.
	if s.Pod != (evidence.PodRef{}) && !s.MayBeIn(step.RunPodSandbox, step.CreateContainer, step.StartContainer,
		step.StopContainer, step.StopPodSandbox, step.RemoveContainer, step.RemovePodSandbox) {
		return Cause{}, false
	}
	if s.Step == step.StopContainer && s.Age() < s.Granted {
		return Cause{}, false
	}
	for _, p := range append([]evidence.Process{s.Node.Host.Runtime}, s.Host.Processes...) {
		t, waits := find(p.Threads, waitsForDisk)
		if !waits || p.Role == evidence.InContainer {
			continue
		}
		return Cause{
			Summary:        "the node's disk is saturated, and the runtime is waiting for it",
			Advice:         "ask the node's operator to find what is loading the disk",
			OperatorAdvice: "check whether the disk has hit its IOPS limit, and see which processes have written most",
			Command:        heavyWriters,
			Evidence: []Fact{
				pressureFact(*pressure),
				{Text: p.Ref().String() + " waits for the disk", PID: p.PID, Path: t.File},
				stackFact(t, p.PID),
			},
			Culprit: "disk",
		}, true
	}
	return Cause{}, false
}

func waitsForDisk(t evidence.Thread) bool {
	return t.State == 'D' && t.RemoteFilesystem() == "" && t.In("io_schedule", "folio_wait_", "wait_on_page",
		"wait_on_buffer", "jbd2_", "wait_transaction_locked", "xlog_", "xfs_log_force", "btrfs_sync_",
		"btrfs_commit_", "balance_dirty_pages", "wb_wait_for_completion", "submit_bio", "blk_", "rq_qos_wait",
		"sync_inodes_sb", "iomap_dio_rw")
}

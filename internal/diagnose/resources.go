package diagnose

import (
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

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
		cause.OperatorAdvice = "remove files that have piled up on " + r.Path + ", or give it more inodes; see which folders have most"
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

package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// A shortage says whose memory ran out.
type shortage int

const (
	ofEither shortage = iota
	ofLimit
	ofNode
)

// oomKilled reports whether the kernel ended the step's container for memory. A runtime can miss that, and report a
// plain SIGKILL.
func oomKilled(s evidence.Snapshot) bool {
	exit, cgroup := lastExit(s), s.Limits.Memory
	return exit.Reason == "OOMKilled" ||
		exit.ExitCode == exitKilled && cgroup != nil && cgroup.Kills > int64(evidence.StatusOf(s.API, s.Container).RestartCount)
}

// ranFor is how long the step's container lasted; zero if that is not known.
func ranFor(s evidence.Snapshot) time.Duration {
	if exit := lastExit(s); exit.StartedAt.Unix() > 0 {
		return max(0, exit.FinishedAt.Sub(exit.StartedAt.Time))
	}
	return 0
}

// memoryLimit is the lower of a container's limit and the pod's, and says which it is. The sandbox has only the pod's.
func memoryLimit(s evidence.Snapshot, container string) (limit resource.Quantity, name string, ok bool) {
	if own := evidence.SpecOf(s.API, container).Resources.Limits[corev1.ResourceMemory]; !own.IsZero() {
		limit, name, ok = own, "its memory limit of "+own.String(), true
	}
	// The kernel rounds a limit down to whole pages, so that the cgroup shows nothing of one that is less than a page.
	if i := slices.IndexFunc(s.Specs(), limitInThousandths); i >= 0 && (!ok || s.Specs()[i].Name == container) {
		c := s.Specs()[i]
		limit = c.Resources.Limits[corev1.ResourceMemory]
		return limit, fmt.Sprintf("the memory limit of %s of container %s, where m stands for milli", &limit, c.Name), true
	}
	const largestPage = 64 << 10
	if pod := s.Limits.Memory; pod != nil && pod.Max != evidence.Unlimited && (!ok || pod.Max < limit.Value()-largestPage) {
		limit = *resource.NewQuantity(pod.Max, resource.BinarySI)
		return limit, "the pod's memory limit" + cmp.Or(when(pod.Max == 0, ", which is less than one page"), " of "+limit.String()), true
	}
	return limit, name, ok
}

// whoseMemory goes by the pod's cgroup, as a container's own is gone with it. Cgroup v1 counts nothing for the cgroups
// below, so there it goes by the most that the pod has ever used.
func whoseMemory(s evidence.Snapshot, container string) shortage {
	limit, _, limited := memoryLimit(s, container)
	pod := s.Limits.Memory
	// The kernel charges in batches, and refuses the one that would pass the limit.
	near := func(limit int64) int64 { return limit - max(limit/20, 256<<10) }
	switch {
	case pod == nil:
		return ofEither
	case !limited:
		return ofNode
	case pod.Counted && pod.Refusals > 0:
		return ofLimit
	case pod.Counted && pod.Kills > 0:
		return ofNode
	case pod.Counted:
		return ofEither // the cgroup is newer than the kill, as after a reboot
	case pod.Peak >= near(pod.Max) || pod.Peak-pod.Held >= near(limit.Value()):
		return ofLimit
	case pod.Peak < near(limit.Value()) && !killedInEarlierSandbox(s):
		return ofNode
	}
	return ofEither
}

// killedInEarlierSandbox reports whether the pod's cgroup may have been made anew since its container ended.
func killedInEarlierSandbox(s evidence.Snapshot) bool {
	sandboxes, exit := s.InRuntime().Sandboxes, lastExit(s)
	return len(sandboxes) > 0 && !exit.FinishedAt.IsZero() && sandboxes[len(sandboxes)-1].Created.After(exit.FinishedAt.Add(time.Second))
}

// noteOOMKill gives the advice and the evidence for a container that was killed for memory, and says how that came about.
func (c *Cause) noteOOMKill(s evidence.Snapshot) (how string) {
	how = "OOMKilled" + when(ranFor(s) > 0, " after "+safetext.Duration(ranFor(s)))
	_, limit, limited := memoryLimit(s, s.Container)
	switch whose := whoseMemory(s, s.Container); {
	case whose == ofLimit:
		how += ", at " + limit
		c.Advice = "look for a leak or a burst of work, or raise the limit; see what it was doing"
	case whose == ofNode:
		how += ", as the node ran out of memory" + when(limited, "; it had not reached "+limit)
		c.Advice = "set its memory request to what it uses, or ask the node's operator to free memory; a higher limit does not help"
		c.OperatorAdvice = "set the pods' memory requests to what they use, or free memory on the node; see the kernel's report"
		c.Command = "dmesg | grep -i -e oom-kill -e 'out of memory' | tail"
	case limited:
		how += ", at " + limit + " or because the node ran out of memory"
		c.Advice = "compare its use of memory with the limit; see what it was doing"
	}
	c.Evidence = append(c.Evidence, memoryFacts(s)...)
	return how
}

func memoryFacts(s evidence.Snapshot) []Fact {
	pod := s.Limits.Memory
	if pod == nil {
		return nil
	}
	text := "the pod's cgroup has no memory limit"
	if pod.Max != evidence.Unlimited {
		text = "the pod's cgroup allows " + resource.NewQuantity(pod.Max, resource.BinarySI).String()
	}
	text += when(pod.Peak > 0, fmt.Sprintf("; it has used up to %.1fMi", float64(pod.Peak)/(1<<20)))
	text += when(pod.Counted, fmt.Sprintf("; it has run out at a limit %d times, and had %d processes killed", pod.Refusals, pod.Kills))
	return []Fact{{Text: text, Path: pod.Dir}}
}

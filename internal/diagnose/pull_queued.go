package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// queuedAfter is longer than the kubelet takes to begin a pull that nothing holds up.
const queuedAfter = 2 * time.Second

// provePullQueued explains a pull that waits for others: in the kubelet, which by default asks for one image at a time,
// or in the runtime, whose download slots serve the whole node.
func provePullQueued(seen evidence.Snapshot) (Cause, bool) {
	p := seen.Pull
	if len(p.Ahead) == 0 || !awaitsPull(seen) {
		return Cause{}, false
	}
	first := p.Ahead[0]
	others := "another pull on the node"
	switch {
	case len(p.Ahead) > 1:
		others = fmt.Sprintf("%d other pulls on the node", len(p.Ahead))
	case first.Pod.Namespace == seen.Pod.Namespace && !first.Sandbox:
		others = "the pull for pod " + safetext.Name(first.Pod.Name)
	}
	advice := "wait; the pod goes on when its turn comes"
	if behindStalled(p) {
		others += ", which stalled"
		advice = "ask the node's operator to end the stalled pull, or move the pod to another node"
	}

	c := pullCause(p, imageTitle(p)+" waits for a download slot behind "+others, advice)
	c.OperatorAdvice = "wait, or raise containerd's max_concurrent_downloads"
	if p.Phase == evidence.PullInQueue {
		c = Cause{Summary: imageTitle(p) + " is queued behind " + others, Advice: advice, Step: step.PullQueue}
		c.OperatorAdvice = "wait, or let the kubelet pull more at once (serializeImagePulls, maxParallelImagePulls)"
	}
	if behindStalled(p) {
		c.Traits = StallsNode
		c.OperatorAdvice = "check the stalled pull's registry, or end that pull by restarting the runtime; with enforce.pullStall the proxy cuts one that stops within a layer"
	}
	if stalled(first) && !awaitsRegistry(first) {
		c.OperatorAdvice = "check the runtime's snapshotter and its disk, or end the stalled pull by restarting the runtime"
	}
	c.OperatorAdvice, c.Command = c.OperatorAdvice+"; to see the pulls ahead", "crilens status"
	c.Culprit = first.ID

	for i, ahead := range p.Ahead[:min(len(p.Ahead), 3)] {
		c.Evidence = slices.Insert(c.Evidence, i, Fact{Text: describePull(ahead, seen.Node)})
	}
	return c, true
}

// awaitsPull reports whether the pod's pull is under way, or has waited too long to be anything but queued.
func awaitsPull(s evidence.Snapshot) bool {
	if s.Pull.Phase != evidence.PullInQueue {
		return s.Pull.Phase != ""
	}
	return s.Node.Now.Sub(s.Pull.NotBefore) >= queuedAfter && (!s.Pull.Retry || retryOverdue(s))
}

// retryOverdue reports whether the pod has made no call for longer than the kubelet can be backing off. That starts at
// firstBackOff and doubles, so it is never longer than that and all the earlier ones together.
func retryOverdue(s evidence.Snapshot) bool {
	const firstBackOff, syncLag = 10 * time.Second, 20 * time.Second
	if s.NoCRICallSince.IsZero() || s.API == nil {
		return false
	}
	longest := min(firstBackOff+max(s.NoCRICallSince.Sub(s.API.CreationTimestamp.Time), 0), evidence.BackOff)
	return s.Node.Now.Sub(s.NoCRICallSince) > longest+syncLag
}

// describePull names the pull's pod and image, so it is for the node's operator only.
func describePull(p evidence.Pull, node *evidence.Node) string {
	who, what := cmp.Or(when(p.Pod.Name != "", safetext.Name(p.Pod.String())), "the runtime"), cmp.Or(safetext.Name(p.Image), "an image")
	_, total := p.Bytes()
	return fmt.Sprintf("%s has been pulling %s for %s", who, what, safetext.Duration(node.Now.Sub(p.Since))) +
		when(total > 0, ": "+downloaded(p)) + when(stalled(p), ", no progress for "+safetext.Duration(p.Idle))
}

package diagnose

import (
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/safetext"
)

// slowPull reports how far a pull has come that is neither stalled nor waiting for another.
func slowPull(seen Snapshot) (Cause, bool) {
	p := seen.Pull
	switch p.Phase {
	case PullResolving:
		return p.cause(PullSlow, "resolving "+p.title()+" at its registry",
			"wait; if it lasts, check that the node can reach the registry"), true
	case PullDownloading:
		return slowDownload(p), true
	case PullUnpacking:
		summary := "unpacking " + p.title()
		if i := slices.IndexFunc(p.Layers, func(l Layer) bool { return l.Unpacking }); i >= 0 {
			_, total := p.Bytes()
			summary += fmt.Sprintf(": layer %d of %d, all %s downloaded", i+1, len(p.Layers), byteSize(total))
		}
		return p.cause(PullSlow, summary, "wait; unpacking is bound by the node's disk and CPU, and fewer files unpack sooner"), true
	case PullUnseen:
		summary := fmt.Sprintf("has waited %s for %s; how many bytes have arrived is unknown",
			safetext.Duration(seen.Node.Now.Sub(p.Since)), p.title())
		c := p.cause(PullSlow, "the pod "+summary, "wait, or check the image's size and the node's connection to the registry")
		c.OperatorAdvice = "wait, or look for the pull in the runtime's log"
		c.Progress = nil
		return c, true
	default:
		return Cause{}, false
	}
}

func slowDownload(p Pull) Cause {
	summary := "downloading " + p.title()
	done, total := p.Bytes()
	if total > 0 {
		summary += ": " + p.amount()
	}
	var left time.Duration
	switch {
	case p.paused():
		summary += ", no progress for " + safetext.Duration(p.Idle)
	case p.Rate >= 1 && total > done:
		const longest = 1000 * time.Hour
		left = max(time.Duration(min(float64(total-done)/p.Rate, longest.Seconds()))*time.Second, time.Second)
		summary += fmt.Sprintf(" at %s/s, about %s left", byteSize(int64(p.Rate)), safetext.Duration(left))
	}
	c := p.cause(PullSlow, summary, "wait; a smaller image, a nearer registry or pulling ahead of time makes it faster")
	c.Progress.ETA = left
	return c
}

// paused reports whether the download has stood still for too long to go by its rate. containerd counts each layer in
// steps of 1 MiB, so a pause says nothing until it has outlasted a few of those.
func (p Pull) paused() bool {
	steps := 2
	for _, l := range p.Layers {
		if l.Partial() {
			steps++
		}
	}
	return p.Idle >= stallAfter/3 || p.Idle >= hangsAfter*2 && p.Rate*p.Idle.Seconds() >= float64(steps<<20)
}

package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// provePullStalled explains a pull that waits for no other and gets nowhere.
func provePullStalled(seen evidence.Snapshot) (Cause, bool) {
	p := seen.Pull
	// The operator may hold a pull to be stalled sooner, and have it cut.
	if !stalled(p) && (seen.PullStall == 0 || StalledFor(p) < seen.PullStall) {
		return Cause{}, false
	}
	idle := safetext.Duration(p.Idle)
	summary := fmt.Sprintf("the pull of %s has had no manifest from the registry for %s", imageTitle(p), idle)
	if _, total := p.Bytes(); total > 0 {
		summary = fmt.Sprintf("the download of %s has stood at %s for %s", imageTitle(p), downloaded(p), idle)
	}
	c := pullCause(p, summary, "check the registry, and any mirror or proxy between it and the node")
	if !awaitsRegistry(p) {
		c.Summary = fmt.Sprintf("the pull of %s has stood still inside the runtime for %s, with no download open", imageTitle(p), idle)
		c.Advice = "ask the node's operator to check the runtime's snapshotter and its disk"
	}
	c.OperatorAdvice = strings.TrimPrefix(c.Advice, "ask the node's operator to ") + "; restarting the runtime ends the pull" +
		when(StalledFor(p) > 0 && !p.Sandbox, ", and with enforce.pullStall the proxy cuts such a pull by itself") + "; first see whom the runtime is connected to"
	c.Command = cmp.Or(when(seen.Node.Host.Runtime.PID != 0, connections(seen.Node.Host.Runtime.PID)), "ss --tcp --numeric --processes")
	if path := ownCall(seen); len(path) > 1 {
		c.Chain, c.Evidence = chainOf(path), append(c.Evidence, pathFacts(seen, path)...)
	}
	c.Culprit = p.ID
	return c, true
}

// provePullSlow reports how far a pull has come that is neither stalled nor waiting for another.
func provePullSlow(seen evidence.Snapshot) (Cause, bool) {
	p := seen.Pull
	switch p.Phase {
	case evidence.PullResolving:
		c := pullCause(p, "resolving "+imageTitle(p)+" at its registry",
			"wait; if it lasts, check that the node can reach the registry")
		c.adviseOperator(seen, c.Advice, evidence.RuntimeLog)
		if path := ownCall(seen); len(path) > 1 && path.End().State.Fault() {
			c.Summary += "; the runtime " + condition(seen, path)
			c = c.along(seen, path)
		}
		return c, true
	case evidence.PullPreparing:
		c := pullCause(p, "the runtime's snapshotter is preparing the layers of "+imageTitle(p),
			"wait; if it lasts, ask the node's operator to check the runtime's snapshotter")
		c.adviseOperator(seen, "wait; if it lasts, check the snapshotter", evidence.RuntimeLog)
		return c, true
	case evidence.PullDownloading:
		return slowDownload(p), true
	case evidence.PullUnpacking:
		summary := "unpacking " + imageTitle(p)
		if i := slices.IndexFunc(p.Layers, func(l evidence.Layer) bool { return l.Unpacking }); i >= 0 {
			done, total := p.Bytes()
			summary += fmt.Sprintf(": layer %d of %d, %s downloaded", i+1, len(p.Layers), cmp.Or(when(done == total, "all "+safetext.Bytes(total)), downloaded(p)))
		}
		return pullCause(p, summary, "wait, as no command speeds it up; unpacking is bound by the node's disk and CPU, and fewer files unpack sooner"), true
	case evidence.PullUnseen:
		summary := fmt.Sprintf("has waited %s for %s; how many bytes have arrived is unknown",
			safetext.Duration(seen.Node.Now.Sub(p.Since)), imageTitle(p))
		c := pullCause(p, "the pod "+summary, "wait, or check the image's size and the node's connection to the registry")
		c.adviseOperator(seen, c.Advice, evidence.RuntimeLog)
		c.Progress = nil
		return c, true
	default:
		return Cause{}, false
	}
}

func slowDownload(p evidence.Pull) Cause {
	done, total := p.Bytes()
	summary := "downloading " + imageTitle(p) + when(total > 0, ": "+downloaded(p))
	var left time.Duration
	switch {
	case paused(p):
		summary += ", no progress for " + safetext.Duration(p.Idle)
	case p.Rate >= 1 && total > done:
		const longest = 1000 * time.Hour
		left = max(time.Duration(min(float64(total-done)/p.Rate, longest.Seconds()))*time.Second, time.Second)
		summary += fmt.Sprintf(" at %s/s, about %s left", safetext.Bytes(int64(p.Rate)), safetext.Duration(left))
	}
	c := pullCause(p, summary, "wait, as no command speeds it up; next time a smaller image, a nearer registry or an earlier pull does")
	c.Progress.ETASeconds = left.Seconds()
	return c
}

// paused reports whether the download has stood still for too long to go by its rate. containerd counts each layer in
// steps of 1 MiB, so a pause says nothing until it has outlasted a few of those.
func paused(p evidence.Pull) bool {
	steps := 2 + len(filter(p.Layers, evidence.Layer.Partial))
	return p.Idle >= stallAfter/3 || p.Idle >= hangsAfter*2 && p.Rate*p.Idle.Seconds() >= float64(steps<<20)
}

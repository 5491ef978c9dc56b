package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// stallAfter is how long a download may stand still before it counts as stalled.
const stallAfter = 30 * time.Second

// StalledFor returns for how long the pull has provably stood still, which is what makes it safe to cut. It is zero
// unless a partly downloaded layer belongs to this pull, nothing of it is being stored or unpacked, and no download
// on the node has moved.
func StalledFor(p evidence.Pull) time.Duration {
	atWork := func(l evidence.Layer) bool { return l.Unpacking || l.Held && (l.Done == l.Size || l.Inherited) }
	begun := func(l evidence.Layer) bool { return l.Held && l.Partial() }
	if p.Phase != evidence.PullDownloading || p.Guessed || slices.ContainsFunc(p.Layers, atWork) || !slices.ContainsFunc(p.Layers, begun) {
		return 0
	}
	return min(p.Idle, p.NodeIdle)
}

// withoutUnwitnessedPull leaves out a pull that no call and no download of its own shows the pod to wait for, if it may
// be another pod's, or the pod's worker is seen at other work.
func withoutUnwitnessedPull(s evidence.Snapshot) evidence.Snapshot {
	worker, seen := podWorker(s)
	inferred := s.Call.IsZero() && (s.Pull.Phase == evidence.PullInQueue || s.Pull.Phase == evidence.PullUnseen)
	if s.Pull.Contested || inferred && seen && !worker.In("kubelet/images.") {
		s.Pull = evidence.Pull{Image: s.Pull.Image}
	}
	return s
}

// behindStalled reports whether the pull waits for others, none of which is getting anywhere.
func behindStalled(p evidence.Pull) bool {
	return len(p.Ahead) > 0 && !slices.ContainsFunc(p.Ahead, func(ahead evidence.Pull) bool { return !stalled(ahead) && !behindStalled(ahead) })
}

func stalled(p evidence.Pull) bool {
	return (awaitsRegistry(p) || p.Phase == evidence.PullPreparing) && p.Idle >= stallAfter
}

func awaitsRegistry(p evidence.Pull) bool {
	return p.Phase == evidence.PullResolving || p.Phase == evidence.PullDownloading
}

// pullCause fills in what all causes share that concern a pull in flight.
func pullCause(p evidence.Pull, summary, advice string) Cause {
	done, total := p.Bytes()
	c := Cause{
		Summary: summary, Advice: advice, Evidence: pullFacts(p),
		Progress: &Progress{Phase: string(p.Phase), Done: done, Total: total, Unit: "bytes"},
		Step:     step.PullImage, Since: p.Since,
	}
	if p.Phase != evidence.PullUnseen && p.Phase != evidence.PullInQueue {
		c.Part = string(p.Phase)
	}
	if p.Sandbox {
		c.Step = step.RunPodSandbox
	}
	return c
}

// imageTitle names the image to the pod's users, to whom the node's pause image is no concern.
func imageTitle(p evidence.Pull) string {
	if p.Sandbox {
		return "the node's sandbox (pause) image"
	}
	if p.Image == "" {
		return "one of the pod's images"
	}
	return "image " + safetext.Name(p.Image)
}

func downloaded(p evidence.Pull) string {
	done, total := p.Bytes()
	return safetext.Bytes(done) + when(total > 0, " of "+safetext.Bytes(total))
}

// pullFacts lists all that was seen of the pull, whether or not it proves anything.
func pullFacts(p evidence.Pull) []Fact {
	done, total := p.Bytes()
	complete := filter(p.Layers, func(l evidence.Layer) bool { return l.Done == l.Size })
	partial, _ := find(p.Layers, evidence.Layer.Partial)
	return asFacts(
		when(partial.Size > 0, fmt.Sprintf("layer %.19s is at %s of %s", safetext.Name(partial.Digest), safetext.Bytes(partial.Done), safetext.Bytes(partial.Size))),
		when(len(p.Layers) > 0 && done <= total, fmt.Sprintf("%d of %d layers downloaded", len(complete), len(p.Layers))),
		when(done > total, fmt.Sprintf("the runtime has stored %s, in %s; it does not show how much is to come", downloaded(p), english.Plural(len(p.Layers), "layer", ""))),
		when(p.Phase == evidence.PullResolving, "the runtime has begun the pull and holds no manifest for it"),
		when(p.Phase == evidence.PullPreparing, "no download is open for the image, so the pull is not waiting for the registry"),
		safetext.Message(p.Unseen),
		when(p.Sandbox && p.Image != "", "the sandbox image comes from "+safetext.Name(p.Image)),
		when(p.Guessed, "several pulls fit these downloads; they were matched by order of start"))
}

// provePullStalled explains a pull that waits for no other and gets nowhere.
func provePullStalled(seen evidence.Snapshot) (Cause, bool) {
	p := seen.Pull
	// The operator may hold a pull to be stalled sooner, and have it cut.
	if !stalled(p) && (seen.PullStall == 0 || StalledFor(p) < seen.PullStall) {
		return Cause{}, false
	}
	idle := safetext.Duration(p.Idle)
	summary := fmt.Sprintf("the pull of %s has had no manifest from the registry for %s", imageTitle(p), idle)
	if len(p.Layers) > 0 {
		summary = fmt.Sprintf("the download of %s has stood at %s for %s", imageTitle(p), downloaded(p), idle)
	}
	c := pullCause(p, summary, "check the registry, and any mirror or proxy between it and the node")
	if !awaitsRegistry(p) {
		c.Summary = fmt.Sprintf("the pull of %s has stood still inside the runtime for %s, with no download open", imageTitle(p), idle)
		c.Advice = "ask the node's operator to check the runtime's snapshotter and its disk"
	}
	c.OperatorAdvice = strings.TrimPrefix(c.Advice, "ask the node's operator to ") + "; restarting the runtime ends the pull" +
		when(StalledFor(p) > 0 && !p.Sandbox, ", and with "+seen.Node.Runtime.Profile().EndsStalledPull+" cuts such a pull by itself") + "; first see whom the runtime is connected to"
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
	summary := "downloading " + imageTitle(p) + when(len(p.Layers) > 0, ": "+downloaded(p))
	var left time.Duration
	switch {
	case paused(p):
		summary += ", no progress for " + safetext.Duration(p.Idle)
	case p.Rate >= 1 && total > done:
		const longest = 1000 * time.Hour
		left = max(time.Duration(min(float64(total-done)/p.Rate, longest.Seconds()))*time.Second, time.Second)
		summary += fmt.Sprintf(" at %s/s, about %s left", safetext.Bytes(int64(p.Rate)), safetext.Duration(left))
	case p.Rate >= 1 && total == 0:
		summary += " at " + safetext.Bytes(int64(p.Rate)) + "/s"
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
		c.OperatorAdvice = "check the stalled pull's registry, or end that pull by restarting the runtime; with " +
			seen.Node.Runtime.Profile().EndsStalledPull + " cuts one that stops within a layer"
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
	return fmt.Sprintf("%s has been pulling %s for %s", who, what, safetext.Duration(node.Now.Sub(p.Since))) +
		when(len(p.Layers) > 0, ": "+downloaded(p)) + when(stalled(p), ", no progress for "+safetext.Duration(p.Idle))
}

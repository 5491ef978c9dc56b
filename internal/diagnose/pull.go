package diagnose

import (
	"fmt"
	"slices"
	"time"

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
	return safetext.Bytes(done) + " of " + safetext.Bytes(total)
}

// pullFacts lists all that was seen of the pull, whether or not it proves anything.
func pullFacts(p evidence.Pull) []Fact {
	complete := filter(p.Layers, func(l evidence.Layer) bool { return l.Done == l.Size })
	partial, _ := find(p.Layers, evidence.Layer.Partial)
	return asFacts(
		when(partial.Partial(), fmt.Sprintf("layer %.19s is at %s of %s", safetext.Name(partial.Digest), safetext.Bytes(partial.Done), safetext.Bytes(partial.Size))),
		when(len(p.Layers) > 0, fmt.Sprintf("%d of %d layers downloaded", len(complete), len(p.Layers))),
		when(p.Phase == evidence.PullResolving, "the runtime has begun the pull and holds no manifest for it"),
		when(p.Phase == evidence.PullPreparing, "no download is open for the image, so the pull is not waiting for the registry"),
		safetext.Message(p.Unseen),
		when(p.Sandbox && p.Image != "", "the sandbox image comes from "+safetext.Name(p.Image)),
		when(p.Guessed, "several pulls fit these downloads; they were matched by order of start"))
}

package diagnose

import (
	"fmt"
	"time"

	"github.com/crilens/crilens/internal/safetext"
	"github.com/crilens/crilens/internal/step"
)

// stallAfter is how long a download may stand still before it counts as stalled.
const stallAfter = 30 * time.Second

// PullPhase is what a pull is busy with.
type PullPhase string

// The phases of a pull.
const (
	// PullUnseen is a pull into which the runtime gives no view.
	PullUnseen PullPhase = "pulling"
	// PullInQueue is a pull that the kubelet has not yet asked for, because others are ahead of it.
	PullInQueue PullPhase = "queued"
	// PullResolving lasts until the manifest has arrived.
	PullResolving PullPhase = "resolving"
	// PullAwaitingSlot is a pull that the runtime holds back, because others use all of its download slots.
	PullAwaitingSlot PullPhase = "waiting"
	PullDownloading  PullPhase = "downloading"
	// PullUnpacking begins when the last byte has arrived.
	PullUnpacking PullPhase = "unpacking"
)

// Pull is what the runtime's content store shows of the image that a pod is waiting for. It is zero for a pod that
// waits for none.
type Pull struct {
	// ID is the same for one pull wherever it is seen.
	ID string
	// Pod is zero for a pull whose pod is not known.
	Pod PodRef
	// Image may be a repository only, or empty, for a pull that the kubelet did not ask for.
	Image string
	// Sandbox is set for the pause image, which the runtime pulls inside RunPodSandbox.
	Sandbox bool
	Phase   PullPhase
	// Since is when this attempt began; zero in the queue.
	Since time.Time
	// Unseen says why the phase is PullUnseen.
	Unseen string
	// Guessed is set when the downloads could also be those of another pull that began at the same time.
	Guessed bool

	// Layers are those that the node did not have already.
	Layers []Layer
	// Rate is in bytes per second, over the last half minute.
	Rate float64
	// Idle is for how long none of its downloads has moved.
	Idle time.Duration
	// NodeIdle is for how long the probe has watched no download on the node move and this pull unpack nothing.
	NodeIdle time.Duration

	// Ahead are the pulls that this one waits for, oldest first.
	Ahead []Pull
}

// Layer is one layer of an image on its way to the node.
type Layer struct {
	Digest     string
	Done, Size int64
	// Held is set while this pull, and not another that needs the same layer, is downloading it.
	Held bool
	// Inherited is set while all its bytes are from an earlier pull. If the registry cannot resume, containerd reads
	// them again and drops them, and shows nothing of that.
	Inherited bool
	// Unpacking is set from when the layer is downloaded and its turn has come, until it is unpacked.
	Unpacking bool
}

// Partial reports whether the layer's download has begun and not ended.
func (l Layer) Partial() bool { return l.Done > 0 && l.Done < l.Size }

// Bytes returns how much has been downloaded, and how much there is to download.
func (p Pull) Bytes() (done, total int64) {
	for _, l := range p.Layers {
		done += l.Done
		total += l.Size
	}
	return done, total
}

// StalledFor returns for how long the pull has provably stood still, which is what makes it safe to cut. It is zero
// unless a partly downloaded layer belongs to this pull, nothing of it is being stored or unpacked, and no download
// on the node has moved.
func (p Pull) StalledFor() time.Duration {
	if p.Phase != PullDownloading || p.Guessed {
		return 0
	}
	partial := false
	for _, l := range p.Layers {
		if l.Unpacking || l.Held && (l.Done == l.Size || l.Inherited) {
			return 0
		}
		partial = partial || l.Held && l.Partial()
	}
	if !partial {
		return 0
	}
	return min(p.Idle, p.NodeIdle)
}

// BehindStalled reports whether the pull waits for others, none of which is getting anywhere.
func (p Pull) BehindStalled() bool {
	for _, ahead := range p.Ahead {
		if !ahead.stalled() && !ahead.BehindStalled() {
			return false
		}
	}
	return len(p.Ahead) > 0
}

func (p Pull) stalled() bool {
	return (p.Phase == PullResolving || p.Phase == PullDownloading) && p.Idle >= stallAfter
}

// cause fills in what all causes share that concern a pull in flight.
func (p Pull) cause(code Code, summary, advice string) Cause {
	done, total := p.Bytes()
	c := Cause{
		Code: code, Summary: summary, Advice: advice, Evidence: p.facts(),
		Progress: &Progress{Phase: string(p.Phase), Done: done, Total: total, Unit: "bytes"},
		Step:     step.PullImage, Since: p.Since,
	}
	if p.Sandbox {
		c.Step = step.RunPodSandbox
	}
	return c
}

// title names the image to the pod's users, to whom the node's pause image is no concern.
func (p Pull) title() string {
	if p.Sandbox {
		return "the node's sandbox (pause) image"
	}
	return "image " + safetext.Name(p.Image)
}

func (p Pull) amount() string {
	done, total := p.Bytes()
	return byteSize(done) + " of " + byteSize(total)
}

// facts lists all that was seen of the pull, whether or not it proves anything.
func (p Pull) facts() []Fact {
	const maxLayers = 4
	var facts []Fact
	say := func(format string, args ...any) { facts = append(facts, Fact{Text: fmt.Sprintf(format, args...)}) }
	complete := 0
	for i, l := range p.Layers {
		if l.Done == l.Size {
			complete++
		}
		if len(facts) == maxLayers {
			continue
		}
		name := fmt.Sprintf("layer %d of %d (%s)", i+1, len(p.Layers), safetext.Name(l.Digest[:min(len(l.Digest), len("sha256:")+12)]))
		switch {
		case l.Unpacking:
			say("%s, %s, is being unpacked", name, byteSize(l.Size))
		case l.Partial() && l.Held:
			say("%s is at %s of %s", name, byteSize(l.Done), byteSize(l.Size))
		case l.Partial():
			say("%s is at %s of %s in another pull", name, byteSize(l.Done), byteSize(l.Size))
		}
	}
	switch {
	case len(p.Layers) > 0:
		say("%d of %d layers downloaded", complete, len(p.Layers))
	case p.Phase == PullResolving:
		say("the runtime has begun the pull and holds no manifest for it")
	case p.Phase == PullUnseen:
		say("%s", safetext.Message(p.Unseen))
	}
	if p.Sandbox && p.Image != "" {
		say("the sandbox image comes from %s", safetext.Name(p.Image))
	}
	if p.Guessed {
		say("several pulls fit these downloads; they were matched by order of start")
	}
	return facts
}

// byteSize writes n with about three digits.
func byteSize(n int64) string {
	size, unit := float64(n), "B"
	for _, larger := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if size < 1024 {
			break
		}
		size, unit = size/1024, larger
	}
	if unit == "B" || size >= 100 {
		return fmt.Sprintf("%.0f %s", size, unit)
	}
	return fmt.Sprintf("%.1f %s", size, unit)
}

package diagnose

import (
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/step"
)

func pullCause(t *testing.T, p Pull) Cause {
	t.Helper()
	seen := Snapshot{Subject: Subject{Pod: PodRef{Namespace: "shop", Name: "web"}}, Node: &Node{Now: time.Time{}.Add(time.Minute)}, Pull: p}
	for _, prove := range []rule{queuedPull, stalledPull, slowPull} {
		if c, ok := prove(seen); ok {
			return c
		}
	}
	return Cause{}
}

func TestPullCauses(t *testing.T) {
	half := []Layer{{Digest: "sha256:0123456789abcdef", Done: 12 << 20, Size: 25 << 20, Held: true}}
	stalled := Pull{ID: "1", Pod: PodRef{Namespace: "shop", Name: "db"}, Phase: PullDownloading, Layers: half, Idle: time.Minute}
	for summary, tc := range map[string]struct {
		pull Pull
		code Code
		step step.Name
	}{
		"":                                      {},
		"resolving image web:1 at its registry": {Pull{Phase: PullResolving}, PullSlow, step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB at 1.0 MiB/s, about 13s left": {
			Pull{Phase: PullDownloading, Layers: half, Rate: 1 << 20}, PullSlow, step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB, no progress for 20s": {
			Pull{Phase: PullDownloading, Layers: half, Rate: 1 << 20, Idle: 20 * time.Second}, PullSlow, step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB, no progress for 4s": {
			Pull{Phase: PullDownloading, Layers: half, Rate: 1 << 20, Idle: 4 * time.Second}, PullSlow, step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB at 128 KiB/s, about 1m44s left": {
			Pull{Phase: PullDownloading, Layers: half, Rate: 1 << 17, Idle: 7 * time.Second}, PullSlow, step.PullImage},
		"unpacking image web:1: layer 1 of 1, all 2.0 GiB downloaded": {
			Pull{Phase: PullUnpacking, Layers: []Layer{{Done: 2 << 30, Size: 2 << 30, Unpacking: true}}, Idle: time.Hour}, PullSlow, step.PullImage},
		"the pod has waited 1m for image web:1; how many bytes have arrived is unknown": {Pull{Phase: PullUnseen}, PullSlow, step.PullImage},
		"the download of image web:1 has stood at 12.0 MiB of 25.0 MiB for 1m":          {stalled, PullStalled, step.PullImage},
		"the pull of the node's sandbox (pause) image has had no manifest from the registry for 30s": {
			Pull{Phase: PullResolving, Sandbox: true, Idle: 30 * time.Second}, PullStalled, step.RunPodSandbox},
		"image web:1 is queued behind the pull for pod db, which stalled": {Pull{Phase: PullInQueue, Ahead: []Pull{stalled}}, PullQueued, step.PullQueue},
		"image web:1 waits for a download slot behind 2 other pulls on the node": {
			Pull{Phase: PullAwaitingSlot, Idle: time.Hour, Ahead: []Pull{stalled, {Phase: PullDownloading}}}, PullQueued, step.PullImage},
	} {
		tc.pull.Image = "web:1"
		if c := pullCause(t, tc.pull); c.Summary != summary || c.Code != tc.code || c.Step != tc.step {
			t.Errorf("got %s in %s: %q\nwant %s in %s: %q", c.Code, c.Step, c.Summary, tc.code, tc.step, summary)
		}
	}
}

func TestQueuedPullNamesOtherNamespacesOnlyInEvidence(t *testing.T) {
	ahead := Pull{ID: "1", Pod: PodRef{Namespace: "bank", Name: "ledger"}, Image: "bank/ledger:1", Phase: PullResolving, Idle: time.Minute}
	c := pullCause(t, Pull{Image: "web:1", Phase: PullInQueue, Ahead: []Pull{ahead}})
	if text := c.Summary + c.Advice; strings.Contains(text, "bank") || strings.Contains(text, "ledger") {
		t.Errorf("the pod's users read %q", text)
	}
	if !strings.Contains(c.Evidence[0].Text, "bank/ledger has been pulling bank/ledger:1") {
		t.Errorf("the operator reads %q", c.Evidence[0].Text)
	}
	if own := pullCause(t, ahead); c.Culprit == "" || c.Culprit != own.Culprit {
		t.Errorf("culprit %q, but that of the pull ahead is %q", c.Culprit, own.Culprit)
	}
}

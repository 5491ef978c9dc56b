package diagnose

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func causeOfPull(p evidence.Pull) Cause {
	seen := evidence.Snapshot{Subject: evidence.Subject{Pod: evidence.PodRef{Namespace: "shop", Name: "web"}}, Node: &evidence.Node{Now: time.Time{}.Add(time.Minute)}, Pull: p}
	cause, _ := firstProven(only("pull-queued", "pull-stalled", "pull-slow"), seen)
	return cause
}

func TestPullCauses(t *testing.T) {
	half := []evidence.Layer{{Digest: "sha256:0123456789abcdef", Done: 12 << 20, Size: 25 << 20, Held: true}}
	stalled := evidence.Pull{ID: "1", Pod: evidence.PodRef{Namespace: "shop", Name: "db"}, Phase: evidence.PullDownloading, Layers: half, Idle: time.Minute}
	for summary, tc := range map[string]struct {
		pull evidence.Pull
		code Code
		step step.Name
	}{
		"":                                      {},
		"resolving image web:1 at its registry": {evidence.Pull{Phase: evidence.PullResolving}, "pull-slow", step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB at 1.0 MiB/s, about 13s left": {
			evidence.Pull{Phase: evidence.PullDownloading, Layers: half, Rate: 1 << 20}, "pull-slow", step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB, no progress for 20s": {
			evidence.Pull{Phase: evidence.PullDownloading, Layers: half, Rate: 1 << 20, Idle: 20 * time.Second}, "pull-slow", step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB, no progress for 4s": {
			evidence.Pull{Phase: evidence.PullDownloading, Layers: half, Rate: 1 << 20, Idle: 4 * time.Second}, "pull-slow", step.PullImage},
		"downloading image web:1: 12.0 MiB of 25.0 MiB at 128 KiB/s, about 1m44s left": {
			evidence.Pull{Phase: evidence.PullDownloading, Layers: half, Rate: 1 << 17, Idle: 7 * time.Second}, "pull-slow", step.PullImage},
		"unpacking image web:1: layer 1 of 1, all 2.0 GiB downloaded": {
			evidence.Pull{Phase: evidence.PullUnpacking, Layers: []evidence.Layer{{Done: 2 << 30, Size: 2 << 30, Unpacking: true}}, Idle: time.Hour}, "pull-slow", step.PullImage},
		"the pod has waited 1m for image web:1; how many bytes have arrived is unknown": {evidence.Pull{Phase: evidence.PullUnseen}, "pull-slow", step.PullImage},
		"the download of image web:1 has stood at 12.0 MiB of 25.0 MiB for 1m":          {stalled, "pull-stalled", step.PullImage},
		"the pull of the node's sandbox (pause) image has had no manifest from the registry for 30s": {
			evidence.Pull{Phase: evidence.PullResolving, Sandbox: true, Idle: 30 * time.Second}, "pull-stalled", step.RunPodSandbox},
		"image web:1 is queued behind the pull for pod db, which stalled": {evidence.Pull{Phase: evidence.PullInQueue, Ahead: []evidence.Pull{stalled}}, "pull-queued", step.PullQueue},
		"image web:1 waits for a download slot behind 2 other pulls on the node": {
			evidence.Pull{Phase: evidence.PullAwaitingSlot, Idle: time.Hour, Ahead: []evidence.Pull{stalled, {Phase: evidence.PullDownloading}}}, "pull-queued", step.PullImage},
	} {
		tc.pull.Image = "web:1"
		if c := causeOfPull(tc.pull); c.Summary != summary || c.Code != tc.code || c.Step != tc.step {
			t.Errorf("got %s in %s: %q\nwant %s in %s: %q", c.Code, c.Step, c.Summary, tc.code, tc.step, summary)
		}
	}
}

func TestQueuedPullNamesOtherNamespacesOnlyInEvidence(t *testing.T) {
	ahead := evidence.Pull{ID: "1", Pod: evidence.PodRef{Namespace: "bank", Name: "ledger"}, Image: "bank/ledger:1", Phase: evidence.PullResolving, Idle: time.Minute}
	c := causeOfPull(evidence.Pull{Image: "web:1", Phase: evidence.PullInQueue, Ahead: []evidence.Pull{ahead}})
	if text := c.Summary + c.Advice; strings.Contains(text, "bank") || strings.Contains(text, "ledger") {
		t.Errorf("the pod's users read %q", text)
	}
	if !strings.Contains(c.Evidence[0].Text, "bank/ledger has been pulling bank/ledger:1") {
		t.Errorf("the operator reads %q", c.Evidence[0].Text)
	}
	if own := causeOfPull(ahead); c.Culprit == "" || c.Culprit != own.Culprit {
		t.Errorf("culprit %q, but that of the pull ahead is %q", c.Culprit, own.Culprit)
	}
}

func TestPullIsQueuedOnlyOnceItIsOverdue(t *testing.T) {
	for _, tc := range []struct {
		age, quiet  time.Duration
		retry, want bool
	}{
		{0, time.Second, false, false},
		{0, queuedAfter, false, true},
		{time.Second, 15 * time.Second, true, false},
		{time.Second, time.Minute, true, true},
		{time.Hour, evidence.BackOff, true, false},
		{time.Hour, evidence.BackOff + time.Minute, true, true},
	} {
		s := evidence.Snapshot{Subject: evidence.Subject{API: &corev1.Pod{}, NoCRICallSince: time.Now()}}
		s.API.CreationTimestamp.Time, s.Node = s.NoCRICallSince.Add(-tc.age), &evidence.Node{Now: s.NoCRICallSince.Add(tc.quiet)}
		s.Pull = evidence.Pull{Phase: evidence.PullInQueue, Ahead: []evidence.Pull{{}}, NotBefore: s.NoCRICallSince.Add(-tc.age), Retry: tc.retry}
		if _, got := provePullQueued(s); got != tc.want {
			t.Errorf("%+v: got %t", tc, got)
		}
	}
}

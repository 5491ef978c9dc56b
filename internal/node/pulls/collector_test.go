package pulls

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// node is a containerd, a kubelet's view of it, and a Collector that watches.
type node struct {
	*containerd
	evidence.Node
	t         testing.TB
	collector *Collector
	hidden    []step.Name
}

func newNode(t testing.TB) *node {
	t.Helper()
	n := &node{containerd: newContainerd(t), t: t}
	n.Node = evidence.Node{Runtime: evidence.Runtime{Name: "containerd", Pods: map[string]*evidence.RuntimePod{}}}
	n.Kubelet.PullLimit = 1
	n.collector = New("unix://"+n.socket, n.socket)
	t.Cleanup(n.collector.Close)
	return n
}

// waiting returns a pod that has its sandbox, and whose next container has the image.
func (n *node) waiting(name, image string) evidence.Subject {
	pod := evidence.PodRef{Namespace: "shop", Name: name, UID: name}
	n.Runtime.Pods[name] = &evidence.RuntimePod{Pod: pod, Sandboxes: []evidence.Sandbox{{Ready: true, Created: n.now}}}
	return evidence.Subject{Pod: pod, Step: step.KubeletWait, Since: n.now, Container: "app", Image: image, API: &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(n.now)},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", ImagePullPolicy: corev1.PullIfNotPresent}}},
		Status:     corev1.PodStatus{Phase: corev1.PodPending},
	}}
}

func (n *node) calling(name, image string) evidence.Subject {
	s := n.waiting(name, image)
	s.Step, s.Call = step.PullImage, n.now
	n.Pulls = append(n.Pulls, evidence.PullCall{Pod: s.Pod, Image: image, Since: n.now})
	return s
}

// failed returns a pod of that age whose pull has just failed.
func (n *node) failed(name, image string, age time.Duration) evidence.Subject {
	s := n.waiting(name, image)
	s.NoCRICallSince, s.API.CreationTimestamp.Time = n.now, n.now.Add(-age)
	s.API.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "app", State: corev1.ContainerState{
		Waiting: &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff"},
	}}}
	return s
}

func (n *node) gather(ctx context.Context, subjects ...evidence.Subject) (found []evidence.Pull, err error) {
	n.Now = n.now
	in := evidence.Inspection{Node: &n.Node}
	for _, s := range subjects {
		s.Hidden = n.hidden
		in.Steps = append(in.Steps, evidence.Snapshot{Subject: s})
	}
	add, err := n.collector.Gather(ctx, nil, in)
	add(&in)
	for _, s := range in.Steps {
		found = append(found, s.Pull)
	}
	return found, err
}

func (n *node) inspect(subjects ...evidence.Subject) []evidence.Pull {
	found, err := n.gather(n.t.Context(), subjects...)
	if err != nil {
		n.t.Error(err)
	}
	return found
}

func (n *node) behindStalled(p evidence.Pull) bool {
	cause := diagnose.Explain(evidence.Snapshot{Node: &n.Node, Pull: p})
	return cause.Code == "pull-queued" && cause.Is(diagnose.StallsNode)
}

// after inspects now, and again once d has passed.
func (n *node) after(d time.Duration, subjects ...evidence.Subject) []evidence.Pull {
	n.inspect(subjects...)
	n.pass(d)
	return n.inspect(subjects...)
}

func expect(t *testing.T, p evidence.Pull, phase evidence.PullPhase, done, total int64) {
	t.Helper()
	if gotDone, gotTotal := p.Bytes(); p.Phase != phase || gotDone != done || gotTotal != total {
		t.Errorf("got %q at %d of %d, want %q at %d of %d", p.Phase, gotDone, gotTotal, phase, done, total)
	}
}

func TestPhasesOfAPull(t *testing.T) {
	n := newNode(t)
	pod := n.calling("web", "registry.test:5000/shop/web:1")
	pull := n.begin()
	expect(t, n.inspect(pod)[0], evidence.PullResolving, 0, 0)

	pull.resolve("registry.test/shop/web", 10*mib, 30*mib).extract(0).receive(0, 0).receive(1, 0)
	n.pass(4 * time.Second)
	pull.receive(0, 3*mib).receive(1, 5*mib)
	got := n.inspect(pod)[0]
	expect(t, got, evidence.PullDownloading, 8*mib, 40*mib)
	if got.Rate < 1.9*mib || got.Rate > 2.1*mib || got.Guessed {
		t.Errorf("rate %.0f and guessed %t, want 2 MiB/s for certain", got.Rate, got.Guessed)
	}

	pull.complete(0).complete(1).extract(1)
	got = n.inspect(pod)[0]
	expect(t, got, evidence.PullUnpacking, 40*mib, 40*mib)
	if got.Layers[0].Unpacking || !got.Layers[1].Unpacking {
		t.Errorf("layers %+v, want only the second unpacking", got.Layers)
	}
}

func TestLayersThatTheNodeHasAreLeftOut(t *testing.T) {
	n := newNode(t)
	earlier := n.begin().resolve("docker.io/library/base", 7*mib).complete(0)
	earlier.end()
	pod := n.calling("web", "web")
	n.begin().resolve("docker.io/library/web", 100*mib, 20*mib, 7*mib, 20*mib).extract(1).receive(1, 2*mib).complete(2)
	expect(t, n.inspect(pod)[0], evidence.PullDownloading, 2*mib, 20*mib)
}

func TestParallelPullsStayApart(t *testing.T) {
	n := newNode(t)
	a, b := n.calling("a", "r.test/a"), n.calling("b", "r.test/b")
	n.begin().resolve("r.test/b", 20*mib).receive(0, 2*mib)
	n.begin().resolve("r.test/a", 10*mib).receive(0, mib)
	c := n.calling("c", "r.test/a:other")
	n.begin().resolve("r.test/a", 30*mib).receive(0, 3*mib)
	for i, got := range n.inspect(a, b, c) {
		expect(t, got, evidence.PullDownloading, int64(i+1)*mib, int64(i+1)*10*mib)
		if got.Guessed {
			t.Errorf("pull %d is guessed", i)
		}
	}
}

func TestStalledFor(t *testing.T) {
	for name, tc := range map[string]struct {
		arrange func(n *node, pull *fakePull)
		// meanwhile happens just before the last inspection.
		meanwhile func(n *node, pull *fakePull)
		want      time.Duration
	}{
		"half a layer":      {arrange: func(_ *node, p *fakePull) { p.extract(0).receive(0, 5*mib) }, want: time.Minute},
		"no byte":           {arrange: func(_ *node, p *fakePull) { p.extract(0).receive(0, 0) }},
		"unpacking another": {arrange: func(_ *node, p *fakePull) { p.complete(0).extract(0).receive(1, 5*mib) }},
		"storing another":   {arrange: func(_ *node, p *fakePull) { p.receive(0, 10*mib).receive(1, 5*mib) }},
		"moving": {
			arrange:   func(_ *node, p *fakePull) { p.receive(0, 5*mib) },
			meanwhile: func(_ *node, p *fakePull) { p.receive(0, 6*mib) },
		},
		"another pull moves": {
			arrange:   func(_ *node, p *fakePull) { p.receive(0, 5*mib) },
			meanwhile: func(n *node, _ *fakePull) { n.begin().resolve("r.test/other", 3*mib).receive(0, mib) },
		},
		"another pull frees its slot": {
			arrange: func(n *node, p *fakePull) {
				p.receive(0, 5*mib)
				n.begin().resolve("r.test/other", 3*mib).receive(0, mib)
			},
			meanwhile: func(n *node, _ *fakePull) { n.pulls[1].end() },
		},
		"a layer has just been unpacked": {
			arrange:   func(_ *node, p *fakePull) { p.complete(0).extract(0).receive(1, 5*mib) },
			meanwhile: func(_ *node, p *fakePull) { p.extract(1) },
		},
		"the layer is another pull's": {arrange: func(n *node, _ *fakePull) { n.begin().resolve("r.test/other", 10*mib).receive(0, 5*mib) }},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			pod := n.calling("web", "r.test/web")
			pull := n.begin().resolve("r.test/web", 10*mib, 20*mib)
			tc.arrange(n, pull)
			n.inspect(pod)
			n.pass(time.Minute)
			if tc.meanwhile != nil {
				tc.meanwhile(n, pull)
			}
			if got := diagnose.StalledFor(n.inspect(pod)[0]); got != tc.want {
				t.Errorf("stalled for %s, want %s", got, tc.want)
			}
		})
	}
}

func TestAStallOutlastsTheProber(t *testing.T) {
	n := newNode(t)
	pod := n.calling("web", "r.test/web")
	pull := n.begin().resolve("r.test/web", 10*mib).receive(0, 5*mib)
	stalledAfterReload := func() time.Duration {
		saved, err := json.Marshal(n.Downloads)
		n.Downloads = evidence.Downloads{}
		if err != nil || json.Unmarshal(saved, &n.Downloads) != nil {
			t.Fatalf("saved %q: %v", saved, err)
		}
		n.collector = New(n.socket, n.socket)
		t.Cleanup(n.collector.Close)
		n.pass(time.Minute)
		return diagnose.StalledFor(n.inspect(pod)[0]).Round(time.Second)
	}
	n.inspect(pod)
	for _, want := range []time.Duration{time.Minute, 2 * time.Minute} {
		if got := stalledAfterReload(); got != want {
			t.Errorf("stalled for %s, want %s", got, want)
		}
	}
	pull.receive(0, 6*mib)
	if got := stalledAfterReload(); got != 0 {
		t.Errorf("it moved unwatched, and is stalled for %s", got)
	}
}

func TestNoStallIsClaimedFromWhatWasNotWatched(t *testing.T) {
	n := newNode(t)
	pod := n.calling("web", "r.test/web")
	n.begin().resolve("r.test/web", 10*mib).receive(0, 5*mib)
	n.pass(time.Hour)
	if got := n.inspect(pod)[0]; diagnose.StalledFor(got) != 0 || got.Idle < time.Hour {
		t.Errorf("a first inspection gives stalled for %s and idle for %s", diagnose.StalledFor(got), got.Idle)
	}

	n.pass(10 * time.Second)
	n.change(func() { n.hang = true })
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	found, err := n.gather(ctx, pod)
	if err == nil {
		t.Error("a content store that does not answer is no error")
	}
	got := found[0]
	expect(t, got, evidence.PullDownloading, 5*mib, 10*mib)
	if diagnose.StalledFor(got) != 0 {
		t.Errorf("stalled for %s while containerd does not answer", diagnose.StalledFor(got))
	}
}

func TestTwoTagsAtOnceAreNeverCut(t *testing.T) {
	n := newNode(t)
	a, b := n.calling("a", "r.test/web:1"), n.calling("b", "r.test/web:2")
	n.begin().resolve("r.test/web", 10*mib).receive(0, mib)
	n.begin().resolve("r.test/web", 20*mib).receive(0, mib)
	for i, got := range n.after(time.Minute, a, b) {
		if !got.Guessed || diagnose.StalledFor(got) != 0 {
			t.Errorf("pull %d: guessed %t, stalled for %s", i, got.Guessed, diagnose.StalledFor(got))
		}
	}
}

func TestWaitForADownloadSlot(t *testing.T) {
	n := newNode(t)
	n.calling("big", "r.test/big")
	big := n.begin().resolve("r.test/big", 10*mib, 11*mib, 12*mib).receive(0, mib).receive(1, mib).receive(2, mib)
	pod := n.calling("small", "r.test/small")
	n.begin().resolve("r.test/small", 5*mib).receive(0, 0)
	n.pass(time.Minute)
	big.receive(0, 2*mib)

	got := n.inspect(pod)[0]
	expect(t, got, evidence.PullAwaitingSlot, 0, 5*mib)
	if len(got.Ahead) != 1 || got.Ahead[0].Pod.Name != "big" || n.behindStalled(got) {
		t.Errorf("ahead of it: %+v", got.Ahead)
	}
	if got = n.after(time.Minute, pod)[0]; !n.behindStalled(got) || diagnose.StalledFor(got) != 0 {
		t.Errorf("behind a stall %t, itself stalled for %s", n.behindStalled(got), diagnose.StalledFor(got))
	}
	big.complete(0)
	if got = n.inspect(pod)[0]; got.Phase != evidence.PullDownloading || got.Idle != 0 {
		t.Errorf("given a slot, it is %q and idle for %s", got.Phase, got.Idle)
	}
}

func TestNoSlotIsAwaitedWhileOneIsFree(t *testing.T) {
	for version, layers := range map[string]int{"v1.7.27": 3, "2.1.0": 4} {
		n := newNode(t)
		n.Runtime.Version = version
		big := n.begin().resolve("r.test/big", 10*mib, 11*mib, 12*mib, 13*mib)
		for i := range layers {
			big.receive(i, mib)
		}
		pod := n.calling("small", "r.test/small")
		n.begin().resolve("r.test/small", 5*mib).receive(0, 0)
		n.inspect(pod)
		big.complete(3)
		expect(t, n.after(time.Minute, pod)[0], evidence.PullDownloading, 0, 5*mib)
	}
}

func TestQueue(t *testing.T) {
	for _, proxied := range []bool{true, false} {
		n := newNode(t)
		n.images = []*cri.Image{{RepoTags: []string{"r.test/present"}}}
		first := n.calling("first", "r.test/first")
		if !proxied {
			n.hidden = step.With(step.Lifecycle)
			n.Pulls, first.Step, first.Call = nil, step.KubeletWait, time.Time{}
		}
		n.begin().resolve("r.test/first", 10*mib).receive(0, mib)
		always := n.waiting("always", "r.test/present")
		always.API.Spec.Containers[0].ImagePullPolicy = corev1.PullAlways
		subjects := []evidence.Subject{first, n.waiting("lacks", "r.test/second"), n.waiting("twin", "r.test/first"), always, n.waiting("has", "r.test/present")}

		var phases []evidence.PullPhase
		found := n.after(time.Minute, subjects...)
		for _, p := range found {
			phases = append(phases, p.Phase)
		}
		want := []evidence.PullPhase{evidence.PullDownloading, evidence.PullInQueue, evidence.PullInQueue, evidence.PullInQueue, ""}
		if !slices.Equal(phases, want) {
			t.Fatalf("proxied %t: phases %q, want %q", proxied, phases, want)
		}
		if alone := n.inspect(subjects[1])[0]; !n.behindStalled(alone) || alone.Ahead[0].ID != found[0].ID {
			t.Errorf("proxied %t: asked about alone, it is behind %+v", proxied, alone.Ahead)
		}
	}
}

func TestNothingIsQueuedWhileTheKubeletHasRoom(t *testing.T) {
	n := newNode(t)
	n.Kubelet.PullLimit = 2
	a, b := n.calling("a", "r.test/a"), n.calling("b", "r.test/b")
	c := n.waiting("c", "r.test/c")
	if got := n.inspect(a, b, c)[2]; !got.NotBefore.Equal(n.now) {
		t.Errorf("a pod that has just got its sandbox has had it since %s", got.NotBefore)
	}
	if got := n.after(time.Minute, c)[0]; got.Phase != evidence.PullInQueue {
		t.Errorf("with every place taken it is %q", got.Phase)
	}
	n.Pulls = n.Pulls[:1]
	if got := n.inspect(c)[0]; got.Phase != "" {
		t.Errorf("with a place free it is %q", got.Phase)
	}
}

func TestOnlyTheKubeletsLimitMakesAQueue(t *testing.T) {
	for limit, want := range map[evidence.PullLimit]evidence.PullPhase{
		1: evidence.PullInQueue, 2: "", evidence.NoPullLimit: "", evidence.UnknownPullLimit: "",
	} {
		n := newNode(t)
		n.Kubelet.PullLimit = limit
		n.calling("a", "r.test/a")
		if got := n.after(time.Minute, n.waiting("b", "r.test/b"))[0]; got.Phase != want {
			t.Errorf("with a limit of %d and one pull in flight, the pod is %q", limit, got.Phase)
		}
	}
}

func TestALimitThatTheKubeletExceedsIsNotBelieved(t *testing.T) {
	for overlap, want := range map[time.Duration]evidence.PullPhase{time.Second: evidence.PullInQueue, time.Minute: ""} {
		n := newNode(t)
		n.calling("a", "r.test/a")
		n.calling("b", "r.test/b")
		pod := n.waiting("c", "r.test/c")
		n.after(overlap, pod)
		n.Pulls = n.Pulls[1:]
		if got := n.after(time.Minute, pod)[0]; got.Phase != want {
			t.Errorf("after two pulls overlapped for %s, the pod is %q", overlap, got.Phase)
		}
	}
}

func TestLeaseOfADeadContainerdHoldsUpNobody(t *testing.T) {
	n := newNode(t)
	n.hidden = step.With(step.Lifecycle)
	n.begin().resolve("r.test/old", 10*mib).receive(0, mib).lease.CreatedAt = timestamppb.New(time.Now().Add(-time.Hour))
	if got := n.after(time.Minute, n.waiting("web", "r.test/web"))[0]; got.Phase != "" {
		t.Errorf("the pod is %q", got.Phase)
	}
}

func TestPauseImage(t *testing.T) {
	n := newNode(t)
	pod := evidence.Subject{Pod: evidence.PodRef{Name: "web", UID: "web"}, Step: step.RunPodSandbox, Call: n.now}
	n.begin().resolve("r.test/infra", 10*mib).receive(0, mib)
	got := n.inspect(pod)[0]
	expect(t, got, evidence.PullDownloading, mib, 10*mib)
	if !got.Sandbox {
		t.Error("it is not taken for the sandbox image")
	}
	n.change(func() { n.images = []*cri.Image{{Pinned: true}} })
	if got := n.inspect(pod)[0]; got.Phase != "" {
		t.Errorf("with a sandbox image on the node, somebody else's pull makes the pod %q", got.Phase)
	}
}

func TestSnapshotGivesThePauseImageToEveryPodWithoutASandbox(t *testing.T) {
	n := newNode(t)
	n.hidden = step.With(step.Lifecycle)
	first, second := n.waiting("first", "r.test/a"), n.waiting("second", "r.test/b")
	clear(n.Runtime.Pods)
	n.begin().resolve("r.test/pause", 10*mib).receive(0, mib)
	for _, got := range n.inspect(first, second) {
		expect(t, got, evidence.PullDownloading, mib, 10*mib)
	}
}

// spool adds a directory of CRI-O's, a moment from now. With a function, its goroutine is seen to be in that.
func (n *node) spool(name, image, function string, layers ...evidence.Layer) *evidence.Pull {
	n.pass(time.Second)
	n.Runtime.Name, n.Host.Spools = "cri-o", append(n.Host.Spools, evidence.Pull{ID: name, Since: n.now, Layers: layers})
	if function != "" {
		n.Stacks.Runtime = append(n.Stacks.Runtime, evidence.Goroutine{Image: image, Spool: name, Frames: []evidence.Frame{{Function: function}}})
	}
	return &n.Host.Spools[len(n.Host.Spools)-1]
}

const copiesLayers, asksRegistry = "github.com/containers/image/v5/copy.(*imageCopier).copyLayers", "net/http.(*persistConn).roundTrip"

func TestPhasesOfASpooledPull(t *testing.T) {
	for _, c := range []struct {
		function string
		layers   []evidence.Layer
		phase    evidence.PullPhase
		stalls   bool
	}{
		{asksRegistry, nil, evidence.PullResolving, false},
		{copiesLayers, nil, evidence.PullUnseen, false},
		{copiesLayers, []evidence.Layer{{Held: true}}, evidence.PullDownloading, false},
		{copiesLayers, []evidence.Layer{{Done: mib}, {Done: mib, Held: true}}, evidence.PullDownloading, true},
		{"", []evidence.Layer{{Done: mib, Held: true}}, evidence.PullDownloading, true},
		{copiesLayers, []evidence.Layer{{Done: mib, Unpacking: true}, {Done: mib, Held: true}}, evidence.PullDownloading, false},
		{copiesLayers, []evidence.Layer{{Done: mib, Unpacking: true}}, evidence.PullUnpacking, false},
	} {
		n := newNode(t)
		pod := n.calling("web", "r.test/web")
		n.spool("storage1", "r.test/web", c.function, c.layers...).Idle = time.Minute
		if got := n.inspect(pod)[0]; got.ID != "storage1" || got.Phase != c.phase || (diagnose.StalledFor(got) > 0) != c.stalls {
			t.Errorf("%+v gives %+v", c, got)
		}
	}
}

func TestSpoolsGoByTheirGoroutines(t *testing.T) {
	n := newNode(t)
	a, b := n.calling("a", "r.test/a"), n.calling("b", "r.test/b")
	n.spool("podmans", "", "", evidence.Layer{Done: 9 * mib})
	n.spool("storage1", "r.test/b", copiesLayers, evidence.Layer{Done: 2 * mib, Held: true})
	n.spool("storage2", "r.test/a", copiesLayers, evidence.Layer{Done: mib, Held: true})
	for i, got := range n.after(2*time.Second, a, b) {
		if expect(t, got, evidence.PullDownloading, int64(i+1)*mib, 0); got.Guessed || got.Rate == 0 {
			t.Errorf("pull %d: %+v", i, got)
		}
	}
}

func TestOnlyTheRuntimesSpoolMakesAQueue(t *testing.T) {
	for function, want := range map[string]evidence.PullPhase{copiesLayers: evidence.PullInQueue, "": ""} {
		n := newNode(t)
		n.hidden = step.With(step.Lifecycle)
		first, second := n.waiting("first", "r.test/first"), n.waiting("second", "r.test/second")
		n.spool("storage1", "r.test/first", function, evidence.Layer{Done: mib, Held: function != ""})
		if got := n.inspect(second, first)[0]; got.Phase != want {
			t.Errorf("behind %q, the pod is %q", function, got.Phase)
		}
	}
}

func TestSpoolOfADeadRuntimeHoldsUpNobody(t *testing.T) {
	n := newNode(t)
	n.hidden = step.With(step.Lifecycle)
	spool := n.spool("storage1", "r.test/old", copiesLayers, evidence.Layer{Done: mib, Held: true})
	n.pass(time.Minute)
	pod := n.waiting("web", "r.test/web")
	before := n.inspect(pod)[0].Phase
	spool.Layers[0].Held, n.Stacks.Runtime, n.Host.Runtime.Started = false, nil, n.now
	if after := n.inspect(pod)[0].Phase; before != evidence.PullInQueue || after != "" {
		t.Errorf("the pod is %q, and after the restart %q", before, after)
	}
}

func TestImageOnTheNodeIsPulledAgainOnlyIfTheKubeletIsSeenAtIt(t *testing.T) {
	for _, inPuller := range []bool{true, false} {
		w := &waiter{kind: maybeInCall, needs: []need{{image: "r.test/private"}}, inPuller: inPuller}
		if got := w.pickImage(nil); got != inPuller {
			t.Errorf("with the kubelet in its puller %t, got %t", inPuller, got)
		}
	}
}

func TestOtherStepsCostNoCall(t *testing.T) {
	n := newNode(t)
	n.calling("a", "r.test/a")
	hook := n.waiting("b", "r.test/b")
	hook.Step = step.PostStartHook
	n.inspect(hook)
	if n.calls != 0 {
		t.Errorf("%d calls", n.calls)
	}
}

func FuzzManifest(f *testing.F) {
	f.Add(`{"layers":[{"digest":"sha256:aa","size":3}]}`, `{"rootfs":{"diff_ids":["sha256:bb"]}}`)
	f.Add(`{"layers":[{"size":-1}]}`, `{"rootfs":{"diff_ids":[""]}}`)
	f.Add(`{"layers":[{"size":9223372036854775807},{"size":1}]}`, `{"rootfs":{"diff_ids":["x","md5:\u0000"]}}`)
	f.Add(`{"layers":[{},null]}`, `{"rootfs":{"diff_ids":["",""]}}`)
	f.Add(`[`, `null`)
	f.Fuzz(func(t *testing.T, manifestText, configText string) {
		m := parseManifest([]byte(manifestText))
		m.configure([]byte(configText))
		pull := evidence.Pull{Layers: (&lease{}).layers(m, nil)}
		if done, total := pull.Bytes(); done != 0 || total < 0 || len(pull.Layers) > maxLayers {
			t.Errorf("%d of %d bytes in %d layers", done, total, len(pull.Layers))
		}
	})
}

func FuzzNames(f *testing.F) {
	for _, seed := range []string{"nginx", "r.test:5000/a-b/c:1", "[::1]:5000/a", "a@sha256:" + strings.Repeat("0", 64), "", "A b", "-@"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if s := sourceOf(name); s.repository != "" && !strings.Contains(s.repository, "/") || !strings.HasSuffix(name, s.digest) {
			t.Errorf("source %+v", s)
		}
		if got := digestOf("layer-" + name + "@sha256:ab"); got != "sha256:ab" {
			t.Errorf("digest %q", got)
		}
	})
}

func BenchmarkInspectionOfALongQueue(b *testing.B) {
	n := newNode(b)
	subjects := []evidence.Subject{n.calling("first", "r.test/first")}
	n.begin().resolve("r.test/first", 10*mib).receive(0, mib)
	for i := range 1100 {
		subjects = append(subjects, n.waiting(fmt.Sprint(i), fmt.Sprint("r.test/image-", i)))
	}
	for b.Loop() {
		n.pass(2 * time.Second)
		n.inspect(subjects...)
	}
}

func TestPullBehindAnotherPullsUnpackingIsNotStalled(t *testing.T) {
	n := newNode(t)
	a := n.calling("a", "cuda:1")
	leader := n.begin().resolve("docker.io/library/cuda", 3000*mib, 10*mib)
	b := n.calling("b", "cuda:1")
	n.begin().resolve("docker.io/library/cuda", 3000*mib, 10*mib)
	leader.extract(0).receive(0, 100*mib)
	n.inspect(a, b)
	n.pass(time.Minute)
	leader.complete(0).complete(1)
	got := n.after(time.Minute, a, b)[1]
	if done, total := got.Bytes(); got.Phase != evidence.PullUnpacking || done != total || got.Idle > time.Second {
		t.Errorf("got %+v", got)
	}
}

func TestResumedPullIsNotCutBeforeItsFirstByte(t *testing.T) {
	n := newNode(t)
	old := n.begin().resolve("docker.io/library/cuda", 9000*mib).receive(0, 8000*mib)
	old.end()
	n.pass(time.Minute)
	a := n.calling("a", "cuda:1")
	resumed := n.begin().resolve("docker.io/library/cuda", 9000*mib).extract(0)
	resumed.resources = append(resumed.resources, old.resources[len(old.resources)-1])
	if got := n.after(time.Hour, a)[0]; diagnose.StalledFor(got) > 0 || !got.Layers[0].Held {
		t.Errorf("got %+v", got)
	}
	resumed.receive(0, 8001*mib)
	if got := n.after(time.Hour, a)[0]; diagnose.StalledFor(got) == 0 {
		t.Errorf("after its first byte: %+v", got)
	}
}

func TestPullWithNoDownloadOpenIsNotPutDownToTheRegistry(t *testing.T) {
	n := newNode(t)
	pod := n.calling("web", "registry.test:5000/shop/web:1")
	pull := n.begin().resolve("registry.test/shop/web", 10*mib, 30*mib)
	check := func(phase evidence.PullPhase, done int64) {
		t.Helper()
		got := n.after(time.Minute, pod)[0]
		expect(t, got, phase, done, 40*mib)
		cause := diagnose.Explain(evidence.Snapshot{Subject: pod, Node: &n.Node, Pull: got})
		if strings.Contains(cause.Summary+cause.Advice+cause.OperatorAdvice, "the registry") || diagnose.StalledFor(got) > 0 {
			t.Errorf("%s: %+v", phase, cause)
		}
	}
	check(evidence.PullPreparing, 0)
	pull.extract(0).receive(0, 0).complete(0)
	check(evidence.PullUnpacking, 10*mib)
	pull.receive(1, 0)
	expect(t, n.inspect(pod)[0], evidence.PullDownloading, 10*mib, 40*mib)
}

func TestWhoseAnUnnamedPullIsWithoutTheCalls(t *testing.T) {
	for name, c := range map[string]struct {
		// initEnded is when the older pod came back from its init container, counted from the start of the pull.
		initEnded time.Duration
		pulling   []evidence.Goroutine
		want      string
	}{
		"the older pod came later":  {time.Second, nil, "pull-queued pull-stalled"},
		"the stacks name its image": {-time.Second, []evidence.Goroutine{{Image: "r.test/culprit"}}, "pull-queued pull-stalled"},
		"nothing tells":             {-time.Second, nil, "unknown unknown"},
	} {
		n := newNode(t)
		n.hidden, n.Stacks.Runtime = step.With(step.Lifecycle), c.pulling
		older := n.waiting("older", "r.test/older")
		n.pass(time.Minute)
		culprit := n.waiting("culprit", "r.test/culprit")
		older.API.Status.InitContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{
			Terminated: &corev1.ContainerStateTerminated{FinishedAt: metav1.NewTime(n.now.Add(c.initEnded))},
		}}}
		n.begin()
		var codes []string
		for _, p := range n.after(time.Minute, older, culprit) {
			codes = append(codes, string(diagnose.Explain(evidence.Snapshot{Node: &n.Node, Pull: p}).Code))
		}
		if got := strings.Join(codes, " "); got != c.want {
			t.Errorf("%s: the causes are %s, want %s", name, got, c.want)
		}
	}
}

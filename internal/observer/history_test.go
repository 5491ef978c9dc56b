package observer

import (
	"bytes"
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/metrics"
	"github.com/crilens/crilens/internal/output/slowsteps"
	"github.com/crilens/crilens/internal/output/spans"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/view"
)

// slowNode plays the kubelet and the API server to a pipeline, on a clock of its own.
type slowNode struct {
	*pipeline
	now         time.Time
	calls, pods uint64
	records     []history.Record
	log         bytes.Buffer
}

func newSlowNode() *slowNode {
	n := &slowNode{now: time.Date(2026, 3, 1, 2, 0, 0, 0, time.UTC)}
	n.pipeline = newPipeline(config.Default(), outputs{
		metrics: metrics.New(""), spans: spans.Spans{Node: func() string { return "node" }}, report: func(decide.Notification) {},
	})
	n.slow.Outputs = slowsteps.Outputs{
		Record: func(r history.Record) { n.records = append(n.records, r) }, Log: slog.New(slog.NewTextHandler(&n.log, nil)),
		Header: func(time.Time) view.Header { return view.Header{Node: "node", Source: view.Proxy} },
	}
	n.timeline.SetSources(timeline.Sources{Calls: true, API: true})
	n.timeline.SetLists(nil, n.now, n.now)
	n.timeline.PodsComplete(n.now)
	return n
}

// pass is one turn of the loop, after d.
func (n *slowNode) pass(d time.Duration) {
	n.now = n.now.Add(d)
	n.timeline.Advance(n.now)
	for c := range n.timeline.Clocks() {
		cause := diagnose.Cause{Code: "cni-hung", Summary: "CNI plugin bridge (ADD) has not returned", Advice: "kill process 7"}
		n.findings.Note(c, evidence.Snapshot{Subject: n.timeline.Subject(c), Node: &evidence.Node{Now: n.now}}, cause, n.now)
	}
	n.act(func(step.CallKey, string) {}, n.now)
}

func (n *slowNode) create(count int) (pods []*corev1.Pod) {
	for range count {
		n.pods++
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: fmt.Sprint("web-", n.pods), UID: types.UID(fmt.Sprint("uid-", n.pods))},
			Spec:       corev1.PodSpec{RestartPolicy: corev1.RestartPolicyAlways, Containers: []corev1.Container{{Name: "app"}}},
			Status:     corev1.PodStatus{Phase: corev1.PodPending},
		}
		n.timeline.SetPod(pod.DeepCopy(), n.now)
		pods = append(pods, pod)
	}
	return pods
}

// begin makes a call for each pod, and returns the function that ends them.
func (n *slowNode) begin(pods []*corev1.Pod, method step.Name) (end func(step.Outcome)) {
	var changes []step.Change
	for _, pod := range pods {
		uid := string(pod.UID)
		target := &step.Target{Namespace: pod.Namespace, Pod: pod.Name, UID: uid, SandboxID: "sandbox-" + uid}
		if strings.HasSuffix(string(method), "Container") {
			target.Container, target.ContainerID = "app", "app-"+uid
		}
		n.calls++
		changes = append(changes, step.Change{Key: step.CallKey{Relay: 1, ID: n.calls}, Call: step.Call{ID: n.calls, Method: method, Target: target}, At: n.now})
		n.timeline.Apply(changes[len(changes)-1])
	}
	return func(outcome step.Outcome) {
		for _, change := range changes {
			change.At, change.Call.End = n.now, &step.End{Outcome: outcome}
			if target := change.Call.Target; outcome == step.OK && (method == step.RunPodSandbox || method == step.CreateContainer) {
				change.Call.End.Made = cmp.Or(target.ContainerID, target.SandboxID)
			}
			n.timeline.Apply(change)
		}
	}
}

func (n *slowNode) run(pods []*corev1.Pod) {
	n.begin(pods, step.CreateContainer)(step.OK)
	n.begin(pods, step.StartContainer)(step.OK)
	for _, pod := range pods {
		pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, ContainerStatuses: []corev1.ContainerStatus{{
			Name: "app", ContainerID: "containerd://app-" + string(pod.UID), State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
		}}}
		n.timeline.SetPod(pod.DeepCopy(), n.now)
	}
	n.pass(time.Second)
}

func (n *slowNode) delete(pods []*corev1.Pod) {
	for _, pod := range pods {
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.NewTime(n.now)), new(int64(0))
		n.timeline.SetPod(pod.DeepCopy(), n.now)
	}
}

func (n *slowNode) remove(pods []*corev1.Pod) {
	n.begin(pods, step.StopContainer)(step.OK)
	n.begin(pods, step.StopPodSandbox)(step.OK)
	for _, pod := range pods {
		pod.Status.Phase = corev1.PodFailed
		n.timeline.RemovePod(pod, n.now)
	}
	n.begin(pods, step.RemovePodSandbox)(step.OK)
	n.pass(time.Second)
}

func TestAStuckStepIsRecordedAsItLastsAndLoggedOnce(t *testing.T) {
	n := newSlowNode()
	healthy := n.create(1)
	n.begin(healthy, step.RunPodSandbox)(step.OK)
	n.run(healthy)
	stuck := n.create(1)
	end := n.begin(stuck, step.RunPodSandbox)
	for age := 10.0; age <= 24*60*60; age += 10 {
		if n.pass(10 * time.Second); age < 30 {
			continue
		}
		if last := n.records[len(n.records)-1]; last.Outcome != "" || age-last.Seconds >= max(30, last.Seconds/4) {
			t.Fatalf("a power cut after %vs would leave %+v", age, last)
		}
	}
	if len(n.records) > 40 || n.log.Len() > 0 {
		t.Errorf("a day has brought %d records, and the log %q", len(n.records), &n.log)
	}
	end(step.OK)
	n.run(stuck)
	n.pass(time.Hour)
	for _, r := range n.records {
		if r.Ref.Name != "web-2" || r.Cause.Code != "cni-hung" || r.Cause.Advice != "" {
			t.Fatalf("there is the record %+v", r)
		}
	}
	if last := n.records[len(n.records)-1]; last.Outcome != step.OK || last.Seconds != 86400 || last.Timeline[len(last.Timeline)-1].Step == step.RunPodSandbox {
		t.Errorf("the last record is %+v", last)
	}
	want := `level=INFO msg="pod was slow" phase=PodStart pod=shop/web-2 uid=uid-2 node=node source=proxy began=2026-03-01T02:00:01.000Z ` +
		`seconds=86400 outcome=finished step=RunPodSandbox cause=cni-hung summary="CNI plugin bridge (ADD) has not returned" ` +
		"slowSteps=RunPodSandbox:86400.000:cni-hung steps=RunPodSandbox:86400.000:ok,CreateContainer/app:0.000:ok,StartContainer/app:0.000:ok\n"
	if _, got, _ := strings.Cut(n.log.String(), " "); got != want {
		t.Errorf("the log is\n%swant\n%s", got, want)
	}
}

func TestSlowLifecyclesLeaveTheHistoryBoundedAndMemoryFlat(t *testing.T) {
	const together, flat = 100, 1 << 20
	count, maxSize := 3000, int64(1<<20)
	if os.Getenv("CRILENS_LAB_FULL_SCALE") != "" {
		count, maxSize = 100_000, config.Default().History.MaxSize
	}
	n, dir, logged := newSlowNode(), t.TempDir(), 0
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC() // a sync.Pool gives up its buffers only at the second
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	var early, goroutines int
	var largest int64
	for lived := together; lived <= count; lived += together {
		// Each round has a writer of its own, as only closing one says that the disk has caught up with this clock.
		writer := history.NewWriter(dir, maxSize, slog.New(slog.DiscardHandler), func() { t.Error("a record was dropped") })
		n.slow.Record = writer.Add
		pods := n.create(together)
		end := n.begin(pods, step.RunPodSandbox)
		n.pass(40 * time.Second)
		if lived/together%4 == 0 { // these are deleted while they hang
			n.delete(pods)
			end(step.Canceled)
		} else {
			end(step.OK)
			n.run(pods)
			n.delete(pods)
		}
		n.remove(pods)
		n.pass(time.Minute)
		writer.Close(time.Hour)

		size, err := history.Check(t.Context(), dir)
		if largest = max(largest, size); err != nil || writer.Err() != nil || size > maxSize {
			t.Fatalf("after %d pods the history has %d bytes: %v, %v", lived, size, err, writer.Err())
		}
		logged += strings.Count(n.log.String(), "pod was slow")
		if n.log.Reset(); lived == 1000 {
			early, goroutines = heap(), runtime.NumGoroutine()
		}
	}
	late := heap()
	if late > early+flat || runtime.NumGoroutine() > goroutines+2 || len(n.slow.Save()) > 0 || logged != count {
		t.Errorf("%d goroutines have become %d, %d steps are still followed, and %d lines were logged; or the heap has grown",
			goroutines, runtime.NumGoroutine(), len(n.slow.Save()), logged)
	}
	h, err := history.Read(t.Context(), dir, history.Query{})
	if err != nil || h.Notes != nil || len(h.Steps) >= count || largest < maxSize*3/4 {
		t.Fatalf("the history has %d steps, and had at most %d bytes: %q, %v", len(h.Steps), largest, h.Notes, err)
	}
	if first := h.Steps[0].Since; len(h.Steps) < together*int(n.now.Sub(first)/(102*time.Second)-1) {
		t.Errorf("%d steps are too few for the time since %s", len(h.Steps), first)
	}
	t.Logf("%d pods: at most %d of %d bytes, with the last %d steps; a heap of %d KiB after 1000 pods and %d KiB at the end",
		count, largest, maxSize, len(h.Steps), early>>10, late>>10)
}

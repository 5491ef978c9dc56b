package timeline

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/pod/step"
)

type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// rig plays the kubelet and the API server for one pod, on a clock of its own.
type rig struct {
	*Timeline
	t   failer
	now time.Time
	api *corev1.Pod

	lastID  uint64
	ended   []*Step
	phases  []*Phase
	stopped []*Clock
	started []time.Time
}

const uid = "0a1b2c3d-0000-4000-8000-000000000001"

func newRig(t failer, configText string, sources Sources) *rig {
	t.Helper()
	cfg, err := config.Parse("test", []byte(configText))
	if err != nil {
		t.Fatalf("%v", err)
	}
	r := &rig{t: t, now: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), api: &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: uid},
		Spec:       corev1.PodSpec{RestartPolicy: corev1.RestartPolicyAlways, Containers: []corev1.Container{{Name: "app", Image: "web:1"}}},
		Status:     corev1.PodStatus{Phase: corev1.PodPending},
	}}
	r.Timeline = New(cfg, r)
	r.SetSources(sources)
	r.SetLists(nil, r.now, r.now)
	r.PodsComplete(r.now)
	return r
}

var everything = Sources{Calls: true, API: true}

func (r *rig) StepEnded(s *Step)                  { r.ended = append(r.ended, s) }
func (r *rig) PhaseEnded(p *Phase)                { r.phases = append(r.phases, p) }
func (r *rig) ClockStopped(c *Clock, _ time.Time) { r.stopped = append(r.stopped, c) }
func (r *rig) PodForgotten(*Pod)                  {}
func (r *rig) PodDropped()                        { r.t.Fatalf("a pod was dropped") }
func (r *rig) PodStarted(_ *Pod, at time.Time)    { r.started = append(r.started, at) }

func (r *rig) pod() *Pod { return r.pods[uid] }

func (r *rig) pass(d time.Duration) {
	r.now = r.now.Add(d)
	r.Advance(r.now)
}

// publish has the API server show the pod, after any change.
func (r *rig) publish(change func(*corev1.Pod)) {
	if change != nil {
		change(r.api)
	}
	r.SetPod(r.api.DeepCopy(), r.now)
}

func running(pod *corev1.Pod) {
	pod.Status.Phase = corev1.PodRunning
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{
		{Name: "app", ContainerID: "containerd://app-0", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
	}
}

func ready(pod *corev1.Pod) {
	pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue})
}

func (r *rig) deleted(pod *corev1.Pod) {
	pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.NewTime(r.now.Add(30*time.Second))), new(int64(30))
}

// call begins one about the pod, and returns the function that ends it.
func (r *rig) call(method step.Name, target step.Target) (end func(step.End)) {
	r.lastID++
	target.Namespace, target.Pod, target.UID = "shop", "web", uid
	key, call := step.CallKey{Relay: 1, ID: r.lastID}, step.Call{ID: r.lastID, Method: method, Target: &target}
	r.Apply(step.Change{Key: key, Call: call, At: r.now})
	return func(end step.End) {
		call.End = &end
		r.Apply(step.Change{Key: key, Call: call, At: r.now})
	}
}

// do makes a call that succeeds after a second.
func (r *rig) do(method step.Name, target step.Target, made string) {
	end := r.call(method, target)
	r.pass(time.Second)
	end(step.End{Outcome: step.OK, Made: made})
}

var (
	inSandbox = step.Target{SandboxID: "sandbox"}
	newApp    = step.Target{SandboxID: "sandbox", Container: "app"}
	app       = step.Target{SandboxID: "sandbox", Container: "app", ContainerID: "app-0"}
)

func (r *rig) startApp() {
	r.do(step.RunPodSandbox, step.Target{}, "sandbox")
	r.do(step.CreateContainer, newApp, "app-0")
	r.do(step.StartContainer, app, "")
}

// requireSteps takes steps such as "RunPodSandbox 1s".
func (r *rig) requireSteps(want ...string) {
	r.t.Helper()
	var got []string
	for _, s := range r.pod().Steps() {
		end := s.End
		if end.IsZero() {
			end = r.now
		}
		got = append(got, fmt.Sprint(s.Name, " ", end.Sub(s.Start)))
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("the steps are %s, want %s", strings.Join(got, ", "), strings.Join(want, ", "))
	}
}

// requireCurrent returns the clock that holds the pod up.
func (r *rig) requireCurrent(name step.Name, over bool) *Clock {
	r.t.Helper()
	c := r.pod().Current(r.now)
	if c == nil {
		r.t.Fatalf("the pod is at rest, want it in %s", name)
	} else if c.Step != name || c.Over(r.now) != over {
		r.t.Fatalf("the pod is in %s (over budget: %t), want %s (%t)", c.Step, c.Over(r.now), name, over)
	}
	return c
}

func (r *rig) requireRest() {
	r.t.Helper()
	if c := r.pod().Current(r.now); c != nil {
		r.t.Fatalf("the pod is in %s, want it at rest", c.Step)
	}
}

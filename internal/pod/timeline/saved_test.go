package timeline

import (
	"encoding/json"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// successor is an observer that starts from what r saved, and from a relay whose ring has moved on.
func (r *rig) successor() *rig {
	var saved Saved
	if data, err := json.Marshal(r.Save()); err != nil || json.Unmarshal(data, &saved) != nil {
		r.t.Fatalf("what was saved does not read back: %v", err)
	}
	next := newRig(r.t, "", everything)
	next.now, next.api, next.lastID = r.now.Add(time.Second), r.api, r.lastID
	next.Inherit(saved, r.now)
	for _, change := range next.WithSavedCalls(nil) {
		next.Apply(change)
	}
	next.pass(0)
	return next
}

func TestWaitKeepsItsAgeOverSeveralObservers(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(func(pod *corev1.Pod) { pod.Spec.InitContainers = []corev1.Container{{Name: "setup"}} })
	r.do(step.RunPodSandbox, step.Target{}, "sandbox")
	r.do(step.CreateContainer, step.Target{SandboxID: "sandbox", Container: "setup"}, "setup-0")
	r.do(step.StartContainer, step.Target{SandboxID: "sandbox", Container: "setup", ContainerID: "setup-0"}, "")
	began := r.now
	r.pass(time.Hour)
	r.Observe(r.requireCurrent(step.InitContainer, true), evidence.Activity{Explained: true}, r.now)

	r = r.successor().successor() // the first never hears from the API server
	r.publish(nil)
	if c := r.requireCurrent(step.InitContainer, true); !c.Since.Equal(began) || c.StartUnknown {
		t.Errorf("its start has moved by %s", c.Since.Sub(began))
	}
	r.requireSteps("RunPodSandbox 1s", "CreateContainer 1s", "StartContainer 1s", "InitContainer 1h0m2s")
}

func TestSavedCallThatTheRelayStillHasCountsOnce(t *testing.T) {
	at, key := time.Now(), step.CallKey{Relay: 1, ID: 2}
	r := newRig(t, "", everything)
	r.Inherit(Saved{Calls: []SavedCall{{Key: key, Call: step.Call{End: &step.End{}}, Start: at, End: at}}}, at)
	earlier := step.Change{Key: step.CallKey{Relay: 1, ID: 1}, At: at.Add(-time.Second)}
	if got := r.WithSavedCalls([]step.Change{earlier, {Key: key, At: at}, {Key: key, At: at}}); len(got) != 3 || got[0].Key != earlier.Key {
		t.Errorf("the changes are %+v", got)
	}
}

func TestStepKeepsItsIDOverAReload(t *testing.T) {
	pull := step.Target{Image: "web:1"}
	for name, begin := range map[step.Name]func(*rig){
		step.InitContainer: func(r *rig) {
			r.publish(func(pod *corev1.Pod) { pod.Spec.InitContainers = []corev1.Container{{Name: "setup"}} })
			r.do(step.CreateContainer, step.Target{SandboxID: "sandbox", Container: "setup"}, "setup-0")
			r.do(step.StartContainer, step.Target{SandboxID: "sandbox", Container: "setup", ContainerID: "setup-0"}, "")
		},
		step.PullImage: func(r *rig) {
			for range 2 * maxSavedCalls { // the first attempt is forgotten
				end := r.call(step.PullImage, pull)
				r.pass(2 * time.Second)
				end(step.End{Outcome: step.Cut})
			}
		},
	} {
		r := newRig(t, "budgets: {InitContainer: never, PullImage: never}", everything)
		r.publish(nil)
		r.do(step.RunPodSandbox, step.Target{}, "sandbox")
		begin(r)
		r.pass(time.Second)
		before := r.requireCurrent(name, false)
		r.Observe(before, evidence.Activity{Explained: true}, r.now)

		r = r.successor()
		r.Missed()
		if r.publish(nil); name == step.PullImage {
			r.call(name, pull)
		}
		if c := r.pod().Current(r.now); c.ID != before.ID || c.Step != name || c.Container != before.Container {
			t.Errorf("%s %s of %q goes on as %s %s of %q", name, before.ID, before.Container, c.Step, c.ID, c.Container)
		}
	}
}

func TestStepIsNewIfAnUnseenAttemptGotThrough(t *testing.T) {
	r := newRig(t, "", everything)
	r.call(step.RunPodSandbox, step.Target{})(step.End{Outcome: step.Timeout})
	before := r.requireCurrent(step.RunPodSandbox, false)
	r.Missed()
	r.pass(time.Minute)
	r.SetLists(map[string]*evidence.RuntimePod{uid: {Pod: r.pod().Ref, Sandboxes: []evidence.Sandbox{{ID: "died", Created: r.now}}}}, r.now, r.now)
	r.call(step.RunPodSandbox, step.Target{})
	if c := r.requireCurrent(step.RunPodSandbox, false); c.ID == before.ID || c.Attempts != 1 {
		t.Errorf("it is attempt %d of step %s, which was %s", c.Attempts, c.ID, before.ID)
	}
}

package timeline

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestALifeHasNoHoles(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(func(pod *corev1.Pod) { pod.Spec.Volumes = []corev1.Volume{{Name: "data"}} })
	r.pass(3 * time.Second)
	r.do(step.RunPodSandbox, step.Target{}, "sandbox")
	r.pass(2 * time.Second)
	r.do(step.CreateContainer, newApp, "app-0")
	r.do(step.StartContainer, app, "")
	r.pass(time.Second)
	r.publish(running)
	r.pass(7 * time.Second)
	r.publish(ready)
	r.requireSteps("VolumeSetup 3s", "RunPodSandbox 1s", "KubeletWait 2s", "CreateContainer 1s", "StartContainer 1s", "KubeletWait 1s", "Readiness 7s")
	r.pass(time.Hour)
	r.requireRest()

	r.publish(r.deleted)
	r.pass(time.Second)
	r.do(step.StopContainer, app, "")
	r.do(step.StopPodSandbox, inSandbox, "")
	r.pass(4 * time.Second)
	r.api.Status.Phase = corev1.PodSucceeded
	r.RemovePod(r.api, r.now)
	r.requireSteps("KubeletWait 1s", "StopContainer 1s", "StopPodSandbox 1s", "VolumeTeardown 4s")
	if len(r.phases) != 2 || r.phases[0].Kind != Start || r.phases[1].Kind != Termination || r.pod().State() != evidence.PodGone {
		t.Errorf("the pod is %s after the phases %+v", r.pod().State(), r.phases)
	}
}

func TestCallsAloneGiveATimeline(t *testing.T) {
	r := newRig(t, "", Sources{Calls: true})
	r.startApp()
	r.pass(time.Minute)
	r.requireRest()
	r.requireSteps("RunPodSandbox 1s", "CreateContainer 1s", "StartContainer 1s")
	if len(r.phases) != 1 || r.phases[0].End.Sub(r.phases[0].Start) != 3*time.Second {
		t.Errorf("want one start of 3s, got %+v", r.phases)
	}
}

func TestClockRunsOnAcrossFailedAttemptsAndPolls(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	for attempt := range 3 {
		end := r.call(step.RunPodSandbox, step.Target{})
		r.pass(time.Second)
		end(step.End{Outcome: step.Error, Error: fmt.Sprintf("no address for sandbox %x", 1000+attempt)})
		r.do("PodSandboxStatus", inSandbox, "")
		r.pass(10 * time.Second)
	}
	c := r.requireCurrent(step.RunPodSandbox, true)
	if s := r.Subject(c); c.Attempts != 3 || s.Repeats != 3 || r.now.Sub(s.Since) != 36*time.Second {
		t.Errorf("got %d attempts, %d alike, over %s", c.Attempts, s.Repeats, r.now.Sub(s.Since))
	}
}

func TestRetryLoopTakesNoMoreRoomAsItGoesOn(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	for range 30 {
		end := r.call(step.RunPodSandbox, step.Target{})
		r.pass(time.Second)
		end(step.End{Outcome: step.Error, Error: "no address left"})
		r.pass(9 * time.Second)
	}
	r.requireSteps("RunPodSandbox 1s", "KubeletWait 9s", "RunPodSandbox 1s", "KubeletWait 9s", "RunPodSandbox 1s",
		"KubeletWait 4m29s", "RunPodSandbox 1s", "KubeletWait 9s")
}

func TestGrantedTimeIsNotCounted(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	r.startApp()
	r.publish(running)
	r.publish(r.deleted)
	stop := app
	stop.Granted = 30 * time.Second
	r.call(step.StopContainer, stop)
	r.pass(39 * time.Second)
	r.requireCurrent(step.StopContainer, false)
	r.pass(time.Second)
	r.requireCurrent(step.StopContainer, true)
}

func TestExecsAreToldApart(t *testing.T) {
	r := newRig(t, "", everything)
	hook := &corev1.LifecycleHandler{Exec: &corev1.ExecAction{}}
	r.publish(func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: hook, PreStop: hook}
	})
	r.startApp()
	probe := app
	probe.Granted = time.Hour
	for _, exec := range []struct {
		target step.Target
		want   step.Name
	}{{probe, step.ExecSync}, {app, step.PostStartHook}, {probe, step.ExecSync}, {app, step.PreStopHook}} {
		r.do(step.ExecSync, exec.target, "")
		if got := r.ended[len(r.ended)-1]; got.Name != exec.want || got.Unsure {
			t.Errorf("got %s (unsure: %t), want %s", got.Name, got.Unsure, exec.want)
		}
	}
}

func TestHookOfAnUnknownPodIsUnsure(t *testing.T) {
	r := newRig(t, "", Sources{Calls: true})
	hooked := app
	hooked.HasPreStop = true
	r.startApp()
	r.call(step.ExecSync, hooked)
	if !r.requireCurrent(step.PostStartHook, false).Last.Unsure {
		t.Error("with no spec it may as well be the preStop hook, which must never be cut")
	}
}

func TestHookThatMakesNoCallIsAStep(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 100}}}
	})
	r.startApp()
	r.pass(159 * time.Second)
	r.requireCurrent(step.PostStartHook, false)
	r.publish(r.deleted)
	r.pass(time.Second)
	r.requireCurrent(step.PostStartHook, true)
}

func TestForceDeletedPodIsOrphanedWhileItsCallHangs(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	end := r.call(step.RunPodSandbox, step.Target{})
	r.RemovePod(r.api, r.now)
	r.pass(time.Hour)
	r.requireCurrent(step.RunPodSandbox, true)
	if state := r.pod().State(); state != evidence.PodOrphaned {
		t.Errorf("it is %s", state)
	}
	end(step.End{Outcome: step.Timeout})
	r.pass(time.Minute)
	r.requireRest()
	if state := r.pod().State(); state != evidence.PodGone {
		t.Errorf("it is %s", state)
	}
}

func TestAgeThatWasNotWitnessedIsAtLeast(t *testing.T) {
	r := newRig(t, "", everything)
	began := r.now.Add(-time.Hour)
	r.publish(func(pod *corev1.Pod) { pod.Status.StartTime = new(metav1.NewTime(began)) })
	if c := r.requireCurrent(step.KubeletWait, true); !c.StartUnknown || !c.Since.Equal(began) {
		t.Errorf("it waits since %s (at least: %t)", c.Since, c.StartUnknown)
	}
}

func TestBackOffIsExcused(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	r.do(step.RunPodSandbox, step.Target{}, "sandbox")
	r.pass(time.Hour)
	r.Observe(r.requireCurrent(step.KubeletWait, true), evidence.Activity{Explained: true, Expected: true}, r.now)
	c := r.requireCurrent(step.KubeletWait, false)
	// Once the excuse is gone, the budget starts afresh.
	r.Observe(c, evidence.Activity{}, r.now)
	r.requireCurrent(step.KubeletWait, false)
	r.pass(time.Minute)
	r.requireCurrent(step.KubeletWait, true)
}

func TestOverrideFollowsThePodsLabels(t *testing.T) {
	r := newRig(t, "overrides: [{match: {labels: {tier: batch}}, budgets: {RunPodSandbox: never}}]", everything)
	r.publish(func(pod *corev1.Pod) { pod.Labels = map[string]string{"tier": "batch"} })
	r.call(step.RunPodSandbox, step.Target{})
	r.pass(time.Hour)
	r.requireCurrent(step.RunPodSandbox, false)
	r.publish(func(pod *corev1.Pod) { pod.Labels = nil })
	r.requireCurrent(step.RunPodSandbox, true)
}

func TestCallWithOnlyAnIDFindsItsPod(t *testing.T) {
	r := newRig(t, "", everything)
	began := r.now
	r.Apply(step.Change{Key: step.CallKey{ID: 1}, At: began, Call: step.Call{Method: step.StartContainer, Target: &step.Target{ContainerID: "old"}}})
	r.pass(time.Minute)
	r.SetLists(map[string]*evidence.RuntimePod{uid: {
		Pod:        evidence.PodRef{Namespace: "shop", Name: "web", UID: uid},
		Containers: []evidence.Container{{ID: "old", Name: "app", State: evidence.Created}},
	}}, r.now, r.now)
	if c := r.requireCurrent(step.StartContainer, true); c.Container != "app" || !c.Since.Equal(began) {
		t.Errorf("it is for container %q, since %s", c.Container, c.Since)
	}
}

func TestHistoryIsBounded(t *testing.T) {
	r := newRig(t, "", everything)
	for i := range 3 * maxGone {
		r.api.UID = types.UID(fmt.Sprint("uid-", i))
		r.publish(nil)
		r.RemovePod(r.api, r.now)
		r.pass(time.Second)
	}
	if len(r.pods) != maxGone || r.pods[string(r.api.UID)] == nil {
		t.Errorf("%d pods are remembered, want the latest %d", len(r.pods), maxGone)
	}
}

// Whatever arrives in whatever order: each call ends once, and a pod that has left the node leaves no clock running.
func TestNothingIsLeftHanging(t *testing.T) {
	calls := []struct {
		method step.Name
		target step.Target
		made   string
	}{
		{step.RunPodSandbox, step.Target{}, "sandbox"}, {step.PullImage, step.Target{Image: "web:1"}, ""},
		{step.CreateContainer, newApp, "app-0"}, {step.StartContainer, app, ""}, {step.ExecSync, app, ""},
		{step.StopContainer, app, ""}, {step.RemoveContainer, app, ""},
		{step.StopPodSandbox, inSandbox, ""}, {step.RemovePodSandbox, inSandbox, ""}, {"ContainerStatus", app, ""},
	}
	outcomes := rapid.SampledFrom([]step.Outcome{step.OK, step.OK, step.Error, step.Canceled, step.Timeout, step.Cut})
	activities := rapid.SampledFrom([]evidence.Activity{
		{}, {Explained: true, Expected: true}, {Explained: true, Step: step.PullQueue}, {Explained: true, Step: step.VolumeSetup},
	})
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t, "", everything)
		if hook := (&corev1.LifecycleHandler{Exec: &corev1.ExecAction{}}); rapid.Bool().Draw(t, "hooks") {
			r.api.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: hook, PreStop: hook}
		}
		var open []func(step.Outcome)
		t.Repeat(map[string]func(*rapid.T){
			"begin": func(t *rapid.T) {
				c := rapid.SampledFrom(calls).Draw(t, "call")
				end := r.call(c.method, c.target)
				open = append(open, func(o step.Outcome) { end(step.End{Outcome: o, Made: c.made}) })
			},
			"end": func(t *rapid.T) {
				if len(open) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(open)-1).Draw(t, "which")
				open[i](outcomes.Draw(t, "outcome"))
				open = append(open[:i], open[i+1:]...)
			},
			"publish": func(t *rapid.T) {
				r.publish([]func(*corev1.Pod){nil, running, r.deleted}[rapid.IntRange(0, 2).Draw(t, "change")])
			},
			"inspect": func(t *rapid.T) {
				if p := r.pod(); p != nil && p.Current(r.now) != nil {
					r.Observe(p.Current(r.now), activities.Draw(t, "activity"), r.now)
				}
			},
			"list":    func(*rapid.T) { r.SetLists(nil, r.now, r.now) },
			"sources": func(t *rapid.T) { r.SetSources(Sources{rapid.Bool().Draw(t, "proxied"), rapid.Bool().Draw(t, "API")}) },
			"pass":    func(t *rapid.T) { r.pass(time.Duration(rapid.IntRange(0, 200).Draw(t, "seconds")) * time.Second) },
		})
		for _, end := range open {
			end(step.OK)
		}
		r.RemovePod(r.api, r.now)
		r.pass(time.Second)
		r.SetLists(nil, r.now, r.now)
		r.pass(time.Hour)
		// A step that only evidence has shown ends when two inspections no longer find it.
		for range 2 {
			if p := r.pod(); p != nil && p.Current(r.now) != nil {
				r.Observe(p.Current(r.now), evidence.Activity{}, r.now)
			}
		}
		r.pass(time.Hour)
		r.pass(time.Hour)

		ends := map[uint64]int{}
		for _, s := range r.ended {
			if s.End.Before(s.Start) {
				t.Fatalf("%s ended before it began", s.Name)
			}
			if s.Call != nil {
				ends[s.Key.ID]++
			}
		}
		for id := range r.lastID {
			if ends[id+1] != 1 {
				t.Fatalf("call %d ended %d times", id+1, ends[id+1])
			}
		}
		for c := range r.Clocks() {
			t.Fatalf("the clock of %s still runs", c.Step)
		}
		if p := r.pod(); p != nil && p.State() != evidence.PodGone {
			t.Fatalf("the pod is %s", p.State())
		}
	})
}

func TestClockCountsNeitherBackOffNorAnotherStep(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	r.startApp()
	r.publish(running)
	r.publish(r.deleted)
	end := r.call(step.StopPodSandbox, inSandbox)
	r.pass(time.Second)
	end(step.End{Outcome: step.Error, Error: "connection refused"})
	r.pass(25 * time.Second)
	r.call(step.StopPodSandbox, inSandbox)
	r.pass(8 * time.Second)
	if ran := r.requireCurrent(step.StopPodSandbox, false).Ran(r.now); ran != 9*time.Second {
		t.Errorf("it has run %s", ran)
	}
	r.pass(time.Second)
	r.requireCurrent(step.StopPodSandbox, true)
}

func TestDebugContainerLeavesThePodRunning(t *testing.T) {
	for _, specFirst := range []bool{true, false} {
		r := newRig(t, "", everything)
		r.publish(nil)
		r.startApp()
		r.publish(running)
		r.pass(time.Hour)
		r.api.Spec.EphemeralContainers = []corev1.EphemeralContainer{{EphemeralContainerCommon: corev1.EphemeralContainerCommon{Name: "debugger", Image: "tools:1"}}}
		if specFirst {
			r.publish(nil)
		}
		r.call(step.PullImage, step.Target{Image: "tools:1"})
		r.publish(nil)
		r.pass(time.Second)
		if c := r.requireCurrent(step.PullImage, false); c.Container != "debugger" || r.pod().State() != evidence.PodRunning {
			t.Errorf("the pod is %s, and the pull is for %q", r.pod().State(), c.Container)
		}
		r.requireSteps("PullImage 1s")
	}
}

package timeline

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var httpPreStop = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{}}}

func granted(target step.Target, d time.Duration) step.Target {
	target.Granted = d
	return target
}

// runWith starts the pod with one more container, named "other".
func (r *rig) runWith(other corev1.Container) {
	other.Name = "other"
	status := corev1.ContainerStatus{Name: "other", ContainerID: "containerd://other-0", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}
	running(r.api)
	if evidence.Sidecar(&other) {
		r.api.Spec.InitContainers, r.api.Status.InitContainerStatuses = []corev1.Container{other}, []corev1.ContainerStatus{status}
	} else {
		r.api.Spec.Containers, r.api.Status.ContainerStatuses = append(r.api.Spec.Containers, other), append(r.api.Status.ContainerStatuses, status)
	}
	r.startApp()
	r.do(step.CreateContainer, step.Target{SandboxID: "sandbox", Container: "other"}, "other-0")
	r.do(step.StartContainer, step.Target{SandboxID: "sandbox", Container: "other", ContainerID: "other-0"}, "")
	r.publish(nil)
	r.requireRest()
}

func TestSidecarThatWaitsItsTurnIsInNoHook(t *testing.T) {
	r := newRig(t, "", everything)
	r.runWith(corev1.Container{RestartPolicy: new(corev1.ContainerRestartPolicyAlways), Lifecycle: httpPreStop})
	r.publish(r.deleted)
	end := r.call(step.StopContainer, granted(app, 30*time.Second))
	r.pass(20 * time.Second)
	for c := range r.Clocks() {
		if c.Step == step.PreStopHook {
			t.Fatal("the sidecar's hook is blamed for the time that the app takes")
		}
	}
	// Now it is its turn, and still no call comes.
	end(step.End{Outcome: step.OK})
	r.pass(10 * time.Second)
	r.requireCurrent(step.PreStopHook, true)
}

func TestGracePeriodBeginsWhenTheStartLetsGo(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{
			PostStart: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{}},
			PreStop:   &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 15}},
		}
	})
	r.startApp()
	end := r.call(step.ExecSync, app)
	r.publish(r.deleted)
	r.pass(10 * time.Minute)
	end(step.End{Outcome: step.OK})
	r.pass(15 * time.Second)
	r.requireCurrent(step.PreStopHook, false)
	// A sleep cannot hang.
	r.pass(5 * time.Second)
	r.requireCurrent(step.KubeletWait, false)
}

func TestEvictionIsGrantedItsGracePeriod(t *testing.T) {
	r := newRig(t, "", everything)
	r.api.Spec.TerminationGracePeriodSeconds = new(int64(300))
	r.runWith(corev1.Container{Lifecycle: httpPreStop})
	r.do(step.StopContainer, app, "")
	r.pass(5 * time.Minute)
	r.requireCurrent(step.KubeletWait, false)
	r.pass(2 * time.Minute)
	r.requireCurrent(step.KubeletWait, true)
}

func TestInterruptedStop(t *testing.T) {
	const grace = 10 * time.Minute
	interrupted := func(t *testing.T) *rig {
		r := newRig(t, "", everything)
		r.runWith(corev1.Container{})
		end := r.call(step.StopContainer, granted(app, grace))
		r.pass(grace / 2)
		end(step.End{Outcome: step.Canceled})
		return r
	}
	t.Run("gets its grace period anew, but once", func(t *testing.T) {
		r := interrupted(t)
		end := r.call(step.StopContainer, granted(app, grace))
		r.pass(grace)
		r.requireCurrent(step.StopContainer, false)
		end(step.End{Outcome: step.Error})
		r.call(step.StopContainer, granted(app, grace))
		r.pass(10 * time.Second)
		r.requireCurrent(step.StopContainer, true)
	})
	t.Run("ends with its container", func(t *testing.T) {
		r := interrupted(t)
		r.do(step.CreateContainer, newApp, "app-1")
		r.pass(time.Second)
		for c := range r.Clocks() {
			if c.Step == step.StopContainer {
				t.Error("its clock still runs")
			}
		}
	})
}

func TestAbandonedRemovalEndsWhenTheRuntimeHasFinishedIt(t *testing.T) {
	for name, target := range map[step.Name]step.Target{step.RemoveContainer: app, step.RemovePodSandbox: inSandbox} {
		r := newRig(t, "", Sources{Calls: true})
		r.startApp()
		r.do(step.StopContainer, app, "")
		r.do(step.StopPodSandbox, inSandbox, "")
		end := r.call(name, target)
		r.pass(time.Minute)
		end(step.End{Outcome: step.Cut})

		listed := &evidence.RuntimePod{
			Pod:        r.pod().Ref,
			Sandboxes:  []evidence.Sandbox{{ID: "sandbox"}},
			Containers: []evidence.Container{{ID: "app-0", SandboxID: "sandbox", Name: "app", State: evidence.Exited}},
		}
		goesOn := func(pods map[string]*evidence.RuntimePod) bool {
			r.pass(time.Second)
			r.SetLists(pods, r.now, r.now)
			return slices.ContainsFunc(r.pod().clocks, func(c *Clock) bool { return c.Step == name })
		}
		pods := map[string]*evidence.RuntimePod{uid: listed}
		if !goesOn(pods) {
			t.Errorf("%s ended with nothing removed", name)
		}
		if listed.Containers = nil; goesOn(pods) != (name == step.RemovePodSandbox) {
			t.Errorf("%s is wrong once the container is gone", name)
		}
		if goesOn(nil) {
			t.Errorf("%s goes on with nothing left", name)
		}
	}
}

func TestInferredHookAgreesWithWhatIsSeen(t *testing.T) {
	deleted := func() *rig {
		r := newRig(t, "", everything)
		r.runWith(corev1.Container{Lifecycle: httpPreStop})
		r.SetSources(Sources{API: true})
		r.publish(r.deleted)
		return r
	}
	see := func(r *rig, stage evidence.Stage) {
		r.pass(5 * time.Second)
		r.Observe(r.pod().Current(r.now), evidence.Activity{Stages: evidence.Stages{"other-0": stage}}, r.now)
	}
	t.Run("never seen", func(t *testing.T) {
		r := deleted()
		see(r, evidence.Signalled)
		r.pass(25 * time.Second)
		r.requireCurrent(step.KubeletWait, false)
		r.requireSteps("KubeletWait 30s")
	})
	t.Run("seen, and then over", func(t *testing.T) {
		r := deleted()
		see(r, evidence.InPreStop)
		see(r, evidence.Signalled)
		r.pass(time.Second)
		r.requireSteps("PreStopHook 10s", "KubeletWait 1s")
	})
	t.Run("begun late", func(t *testing.T) {
		r := deleted()
		see(r, evidence.StopNotBegun)
		see(r, evidence.InPreStop)
		r.pass(20 * time.Second)
		r.requireCurrent(step.PreStopHook, false)
		r.pass(5 * time.Second)
		r.requireCurrent(step.PreStopHook, true)
	})
	t.Run("abandoned with the grace period", func(t *testing.T) {
		r := deleted()
		for range 6 {
			see(r, evidence.InPreStop)
		}
		r.pass(stopLag + time.Second)
		if hook := r.pod().Steps()[0]; hook.Name != step.PreStopHook || hook.Outcome != step.Timeout {
			t.Errorf("%s has ended as %q", hook.Name, hook.Outcome)
		}
	})
	t.Run("guessed", func(t *testing.T) {
		r := deleted()
		r.pass(30 * time.Second)
		r.Observe(r.requireCurrent(step.PreStopHook, true), evidence.Activity{Guessed: true}, r.now)
		r.requireCurrent(step.PreStopHook, false)
	})
}

func TestStopThatFailedOnceGoesOnWhileAFaultIsProven(t *testing.T) {
	r := newRig(t, "", everything)
	r.runWith(corev1.Container{})
	r.publish(r.deleted)
	end := r.call(step.StopContainer, granted(app, time.Second))
	r.pass(2 * time.Second)
	end(step.End{Outcome: step.Error})
	r.pass(5 * time.Second)
	r.Observe(r.requireCurrent(step.KubeletWait, false), evidence.Activity{Step: step.StopContainer, Explained: true, Faulted: true}, r.now)
	r.requireCurrent(step.StopContainer, false)
	r.pass(4 * time.Second)
	r.Observe(r.requireCurrent(step.StopContainer, false), evidence.Activity{Explained: true, Faulted: true}, r.now)
	r.requireCurrent(step.StopContainer, true)
}

func TestPostStartHookThatMakesNoCallFailsWithItsContainer(t *testing.T) {
	for stage, want := range map[evidence.Stage]step.Outcome{evidence.PastPostStart: step.OK, evidence.Signalled: step.Error} {
		r := newRig(t, "", everything)
		r.publish(func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: httpPreStop.PreStop}
		})
		r.startApp()
		hook := r.requireCurrent(step.PostStartHook, false)
		for _, seen := range []evidence.Stage{evidence.InPostStart, stage} {
			r.pass(5 * time.Second)
			r.Observe(hook, evidence.Activity{Stages: evidence.Stages{"app-0": seen}}, r.now)
		}
		if hook.Last.Outcome != want {
			t.Errorf("at stage %d the hook has ended as %q", stage, hook.Last.Outcome)
		}
	}
}

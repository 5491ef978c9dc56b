package decide

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

const someCause = "some-cause"

// stalledNode has that many pods past their budget in one step, for one cause that is due to be announced.
func stalledNode(t *testing.T, name step.Name, pods uint64, traits diagnose.Trait) (*Health, *testCall) {
	call, findings := beginCall(t, "", name), NewFindings()
	for id := uint64(1); id < pods; id++ {
		call.Timeline.Apply(step.Change{Key: step.CallKey{ID: id}, At: call.Now, Call: step.Call{Method: name, Target: &step.Target{UID: fmt.Sprint(id)}}})
	}
	call.Pass(time.Minute)
	for clock := range call.Timeline.Clocks() {
		findings.Note(clock, evidence.Snapshot{}, diagnose.Cause{Code: someCause, Traits: traits, Culprit: "one"}, call.Now)
	}
	h := NewHealth(call.Timeline, findings)
	h.Check(call.Now)
	call.Pass(gathering)
	h.Route.connected = call.Now
	return h, call
}

func TestOneCauseIsTheNodesByItsTraits(t *testing.T) {
	for what, c := range map[string]struct {
		traits            diagnose.Trait
		pods              uint64
		stalls, condition bool
	}{
		"too few pods":           {0, several - 1, false, false},
		"several pods":           {0, several, true, true},
		"several, but only slow": {diagnose.NeverStallsNode, several, true, false},
		"one that stops all":     {diagnose.StallsNode, 1, true, true},
	} {
		h, call := stalledNode(t, step.RunPodSandbox, c.pods, c.traits)
		due, verdict := h.Check(call.Now)
		if stalls, condition := len(due) == 1, verdict != nil && verdict.Cause == someCause; stalls != c.stalls || condition != c.condition {
			t.Errorf("%s: the events are %+v, and the condition is %+v", what, due, verdict)
		}
	}
}

func TestAPodThatGetsFurtherClearsTheNode(t *testing.T) {
	for what, c := range map[string]struct {
		step               step.Name
		made               time.Duration // after the others began to wait
		hostNetwork, ready bool
		container          evidence.ContainerState
		stalled            bool
	}{
		"a later sandbox":            {step: step.RunPodSandbox, made: time.Second, ready: true},
		"a later job that is done":   {step: step.RunPodSandbox, made: time.Second, container: evidence.Exited},
		"an earlier sandbox":         {step: step.RunPodSandbox, made: -time.Second, ready: true, stalled: true},
		"a sandbox that failed":      {step: step.RunPodSandbox, made: time.Second, stalled: true},
		"a sandbox without CNI":      {step: step.RunPodSandbox, made: time.Second, hostNetwork: true, ready: true, container: evidence.Running, stalled: true},
		"a later container":          {step: step.StartContainer, made: time.Second, hostNetwork: true, ready: true, container: evidence.Running},
		"an earlier container":       {step: step.StartContainer, made: -time.Second, ready: true, container: evidence.Running, stalled: true},
		"a container that never ran": {step: step.StartContainer, made: time.Second, ready: true, container: evidence.Exited, stalled: true},
	} {
		h, call := stalledNode(t, c.step, several, 0)
		call.Timeline.SetPod(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "other"}, Spec: corev1.PodSpec{HostNetwork: c.hostNetwork}}, call.Now)
		made := call.Began.Add(c.made)
		other := &evidence.RuntimePod{Sandboxes: []evidence.Sandbox{{ID: "sandbox", Ready: c.ready, Created: made}}}
		if c.container != "" {
			other.Containers = []evidence.Container{{SandboxID: "sandbox", State: c.container, Created: made}}
		}
		if _, verdict := h.Check(call.Now); verdict == nil || verdict.Cause != someCause {
			t.Fatalf("%s: at first the verdict is %+v", what, verdict)
		}
		h.Note(evidence.Runtime{Pods: map[string]*evidence.RuntimePod{"other": other}}, nil, call.Now)
		h.Note(evidence.Runtime{}, nil, call.Now) // its removal changes nothing
		if _, verdict := h.Check(call.Now); (verdict.Cause != "") != c.stalled {
			t.Errorf("%s: the verdict is %+v", what, verdict)
		}
	}
}

func TestVerdictOutlastsARestartOfTheKubeletOnly(t *testing.T) {
	h, call := stalledNode(t, step.RunPodSandbox, several, 0)
	h.Check(call.Now)
	if _, verdict := h.Check(call.Now.Add(relearning)); verdict == nil || verdict.Cause != someCause {
		t.Errorf("while the kubelet restarts, the verdict is %+v", verdict)
	}
	if _, verdict := h.Check(call.Now.Add(relearning + time.Second)); verdict == nil || *verdict != (Verdict{Absent: true}) {
		t.Errorf("with the kubelet gone, the verdict is %+v", verdict)
	}
}

func TestCauseOfTheNodeStaysAsLongAsThatOfAPod(t *testing.T) {
	c := beginCall(t, "", step.RunPodSandbox)
	findings := NewFindings()
	health, stalled := NewHealth(c.Timeline, findings), diagnose.Cause{Code: "runtime-stalled"}
	for i, proven := range []bool{true, false, false, true, false, false, false, false, false} {
		found, ofNode := noCause, []diagnose.Cause(nil)
		if c.Pass(time.Second); proven {
			found, ofNode = stalled, []diagnose.Cause{stalled}
		}
		health.Note(evidence.Runtime{}, ofNode, c.Now)
		ofPod := findings.Note(c.Clock, evidence.Snapshot{}, found, c.Now).Cause.Code == stalled.Code
		if stands := len(health.Stalls(c.Now)) > 0; stands != ofPod || stands != (i < 8) {
			t.Errorf("after inspection %d it stands for the node: %t, and for the pod: %t", i, stands, ofPod)
		}
	}
}

func TestRestartOfTheRuntimeIsNotAnnouncedAfterwards(t *testing.T) {
	c := beginCall(t, "", step.RunPodSandbox)
	health, down := NewHealth(c.Timeline, NewFindings()), []diagnose.Cause{{Code: "runtime-down"}}
	for second := range 20 {
		if c.Pass(time.Second); second == 9 {
			down = nil
		}
		health.Note(evidence.Runtime{}, down, c.Now)
		if due, _ := health.Check(c.Now); len(due) > 0 {
			t.Errorf("after %d s it announces %+v", second, due)
		}
	}
}

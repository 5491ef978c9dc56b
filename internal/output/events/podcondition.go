package events

import (
	"context"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// rewriteAfter is how long the watch has to show a write, and a failed write waits, before it is made again.
	rewriteAfter  = 10 * time.Second
	maxPodChanges = 512
)

// A PodChange gives a pod the condition PodStuck, or takes it away if Condition is zero.
type PodChange struct {
	Pod       *corev1.Pod
	Condition corev1.PodCondition
}

// PodChangeFor returns what it takes for the pod's condition to repeat a warning, or to be absent for a nil warning.
func PodChangeFor(pod *corev1.Pod, warning *decide.Notification, now time.Time) (change PodChange, needed bool) {
	has := kube.PodStuckOf(pod)
	if kube.GatedOnPodStuck(pod) {
		return PodChange{}, false
	}
	if warning == nil {
		return PodChange{Pod: pod}, has.Type != ""
	}
	want := corev1.PodCondition{
		Type: kube.PodStuck, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(now),
		Reason: kube.ConditionReason(string(warning.Cause)), Message: safetext.Message(warning.ForPod),
	}
	if has.Status == want.Status {
		want.LastTransitionTime = has.LastTransitionTime
	}
	return PodChange{pod, want}, !same(has, want)
}

func same(a, b corev1.PodCondition) bool {
	return a.Status == b.Status && a.Reason == b.Reason && a.Message == b.Message
}

// PodConditions writes changes to pods in the background. It needs no retries of its own, as a change that is still
// needed comes again.
type PodConditions struct{ pending chan PodChange }

// NewPodConditions returns a writer that has nothing to write.
func NewPodConditions() *PodConditions { return &PodConditions{make(chan PodChange, maxPodChanges)} }

// Set replaces the changes that are yet to be written. It never waits, and must not be called concurrently.
func (p *PodConditions) Set(changes []PodChange) {
	for range len(p.pending) {
		select {
		case <-p.pending:
		default: // Run has taken it
		}
	}
	for _, change := range changes[:min(len(changes), maxPodChanges)] {
		p.pending <- change
	}
}

// Run passes each change that has not just been tried to write, until ctx ends.
func (p *PodConditions) Run(ctx context.Context, write func(context.Context, PodChange)) {
	type attempt struct {
		condition corev1.PodCondition
		at        time.Time
	}
	tried := map[types.UID]attempt{}
	for {
		select {
		case <-ctx.Done():
			return
		case change := <-p.pending:
			maps.DeleteFunc(tried, func(_ types.UID, a attempt) bool { return time.Since(a.at) >= rewriteAfter })
			if last, ok := tried[change.Pod.UID]; !ok || !same(last.condition, change.Condition) {
				tried[change.Pod.UID] = attempt{change.Condition, time.Now()}
				write(ctx, change)
			}
		}
	}
}

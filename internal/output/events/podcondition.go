package events

import (
	"context"
	"maps"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/text/safetext"
)

// rewriteAfter is how long the watch has to show a write, and a failed write waits, before it is made again.
const rewriteAfter = 10 * time.Second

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

// PodConditions writes changes to pods in the background. It needs no queue and no retries of its own, as a change
// that is still needed comes again.
type PodConditions struct {
	wake chan struct{}

	mu      sync.Mutex
	pending []PodChange
	tried   map[types.UID]attempt
}

type attempt struct {
	condition corev1.PodCondition
	at        time.Time
}

// NewPodConditions returns a writer that has nothing to write.
func NewPodConditions() *PodConditions {
	return &PodConditions{wake: make(chan struct{}, 1), tried: map[types.UID]attempt{}}
}

// Set replaces the changes that are yet to be written. It never waits.
func (p *PodConditions) Set(changes []PodChange, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.tried, func(_ types.UID, a attempt) bool { return now.Sub(a.at) >= rewriteAfter })
	if p.pending = changes; len(changes) > 0 {
		select {
		case p.wake <- struct{}{}:
		default:
		}
	}
}

// next takes a change that has not just been tried.
func (p *PodConditions) next() (PodChange, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.pending) > 0 {
		change := p.pending[0]
		p.pending = p.pending[1:]
		if last, tried := p.tried[change.Pod.UID]; !tried || !same(last.condition, change.Condition) {
			p.tried[change.Pod.UID] = attempt{change.Condition, time.Now()}
			return change, true
		}
	}
	return PodChange{}, false
}

// Run passes each change to write, until ctx ends.
func (p *PodConditions) Run(ctx context.Context, write func(context.Context, PodChange)) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.wake:
		}
		for change, ok := p.next(); ok && ctx.Err() == nil; change, ok = p.next() {
			write(ctx, change)
		}
	}
}

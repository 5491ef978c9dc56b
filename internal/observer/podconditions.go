package observer

import (
	"context"
	"time"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/output/events"
)

// markStuckPods has the condition of each pod repeat the warning that holds for it.
func (p *pipeline) markStuckPods(enabled bool, now time.Time) {
	var changes []events.PodChange
	for pod := range p.timeline.Pods() {
		if !pod.InAPI() {
			continue
		}
		var warning *decide.Notification
		if enabled {
			// An earlier observer's condition stays until this one has had the time to come to the same warning.
			c := pod.Current(now)
			if warning = p.alerts.Warning(pod, now); warning == nil && c != nil && !c.Excused() && p.health.Relearning(c, now) {
				continue
			}
		}
		if change, needed := events.PodChangeFor(pod.API, warning, now); needed {
			changes = append(changes, change)
		}
	}
	p.podConditions.Set(changes)
}

func (o *observer) writePodCondition(ctx context.Context, change events.PodChange) {
	client, err := o.link.Client()
	if err != nil {
		return // the link's error is in the log
	}
	if err := client.SetPodStuck(ctx, change.Pod, change.Condition); err != nil && ctx.Err() == nil {
		o.log.Warn("the pod's condition could not be written", "pod", change.Pod.Namespace+"/"+change.Pod.Name, "error", err)
	}
}

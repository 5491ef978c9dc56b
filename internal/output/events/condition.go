package events

import (
	"context"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	conditionTick = time.Second
	// heartbeat is node-problem-detector's period.
	heartbeat = 5 * time.Minute
)

// Condition keeps the node's condition in line with the latest verdict.
type Condition struct {
	verdict atomic.Pointer[decide.Verdict] // nil until there is one, which leaves an earlier observer's condition as it is
}

// Set never waits.
func (c *Condition) Set(v decide.Verdict) { c.verdict.Store(&v) }

// Run writes the condition when its cause changes, and as a heartbeat, until ctx ends.
func (c *Condition) Run(ctx context.Context, link *kube.Link) {
	var written *decide.Verdict
	var next time.Time
	for try.Pause(ctx, conditionTick); ctx.Err() == nil; try.Pause(ctx, conditionTick) {
		v := c.verdict.Load()
		client, err := link.Client()
		changed := written != nil && v != nil && (v.Absent != written.Absent || v.Cause != written.Cause)
		if v == nil || err != nil || !changed && time.Now().Before(next) {
			continue
		}
		written, next = v, time.Now().Add(heartbeat)
		if writeCondition(ctx, client, *v) != nil {
			written, next = nil, time.Now().Add(5*conditionTick)
		}
	}
}

func writeCondition(ctx context.Context, client *kube.Client, v decide.Verdict) error {
	before, err := client.Condition(ctx, kube.RuntimeStalled)
	switch {
	case err != nil, v.Absent && before.Type == "":
		return err
	case v.Absent:
		return client.RemoveCondition(ctx, kube.RuntimeStalled)
	}
	now := metav1.Now()
	after := corev1.NodeCondition{
		Type: kube.RuntimeStalled, Status: corev1.ConditionFalse, LastHeartbeatTime: now, LastTransitionTime: now,
		Reason: "RuntimeNotStalled", Message: "crilens sees no fault of the node that keeps pods from starting",
	}
	if v.Cause != "" {
		after.Status, after.Reason, after.Message = corev1.ConditionTrue, kube.ConditionReason(string(v.Cause)), safetext.Message(v.Message)
	}
	if before.Status == after.Status {
		after.LastTransitionTime = before.LastTransitionTime
	}
	return client.SetCondition(ctx, after)
}

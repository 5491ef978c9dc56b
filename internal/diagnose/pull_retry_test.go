package diagnose

import (
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestRetryOfAFailedPullIsSlowOnlyOnceItGetsFurther(t *testing.T) {
	for _, c := range []struct {
		age  time.Duration
		pull evidence.Pull
		want Code
	}{
		{time.Second, evidence.Pull{Phase: evidence.PullUnseen}, "pull-failed"},
		{time.Second, evidence.Pull{Phase: evidence.PullResolving}, "pull-failed"},
		{time.Second, evidence.Pull{Phase: evidence.PullDownloading, Layers: []evidence.Layer{{Done: 1, Size: 2}}}, "pull-slow"},
		{ProvenWithin, evidence.Pull{Phase: evidence.PullResolving}, "pull-slow"},
	} {
		now := time.Now()
		s := evidence.Snapshot{Node: &evidence.Node{Now: now}, Pull: c.pull, Subject: evidence.Subject{
			Pod: evidence.PodRef{Namespace: "shop", Name: "web", UID: "1"}, Step: step.PullImage, Image: "web:v1", Call: now.Add(-c.age),
			Failure: evidence.Failure{Step: step.PullImage, Outcome: step.Error, Error: "not found", At: now.Add(-time.Minute)},
		}}
		if got := Explain(s); got.Code != c.want {
			t.Errorf("after %s, %s: the cause is %s, want %s", c.age, c.pull.Phase, got.Code, c.want)
		}
	}
}

package kubelet

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
)

type leaseRig struct {
	*LeaseCollector
	renewed  time.Time
	requests int
}

func newLeaseRig(age time.Duration) *leaseRig {
	r := &leaseRig{renewed: time.Now().Add(-age)}
	r.LeaseCollector = &LeaseCollector{Lookup: func() (evidence.Lease, error) {
		r.requests++
		return evidence.Lease{Renewed: r.renewed, Interval: 10 * time.Second}, nil
	}}
	return r
}

// after inspects one waiting pod, once the pause is over.
func (r *leaseRig) after(pause time.Duration, apiAway bool) time.Duration {
	time.Sleep(pause)
	in := evidence.Inspection{Node: &evidence.Node{APIStale: apiAway}, Steps: []evidence.Snapshot{{Subject: evidence.Subject{Pod: evidence.PodRef{UID: "u"}}}}}
	if add, _ := r.Gather(context.Background(), nil, in); add != nil {
		add(&in)
	}
	return in.Node.Lease.Unrenewed
}

func TestAgeOfTheLease(t *testing.T) {
	for name, test := range map[string]struct {
		age  time.Duration
		play func(*leaseRig) time.Duration
		want time.Duration
	}{
		"one reading tells it": {time.Minute, func(r *leaseRig) time.Duration { r.after(0, true); return r.after(time.Second, false) }, 61 * time.Second},
		"an outage does not count": {0, func(r *leaseRig) time.Duration {
			r.after(0, false)
			r.after(time.Minute, true)
			return r.after(time.Second, false)
		}, time.Second},
		"the clock was stepped forward": {0, func(r *leaseRig) time.Duration {
			r.after(0, false)
			r.renewed = r.renewed.Add(-time.Hour)
			return r.after(11*time.Second, false)
		}, 11 * time.Second},
		"the clock was stepped back": {-time.Hour, func(r *leaseRig) time.Duration { r.after(0, false); return r.after(time.Minute, false) }, time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				if got := test.play(newLeaseRig(test.age)); got != test.want {
					t.Errorf("got %s, want %s", got, test.want)
				}
			})
		})
	}
}

func TestLeaseIsReadOnlyWhenARenewalIsDueAndAPodWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newLeaseRig(0)
		for range 9 {
			r.after(time.Second, false)
		}
		time.Sleep(time.Minute)
		if _, err := r.Gather(t.Context(), nil, evidence.Inspection{Node: &evidence.Node{}}); err != nil || r.requests != 1 {
			t.Errorf("%d requests, error %v", r.requests, err)
		}
	})
}

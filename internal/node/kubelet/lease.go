package kubelet

import (
	"context"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// leaseStaleAfter is how long the last reading is used while the next request hangs.
const leaseStaleAfter = 15 * time.Second

// LeaseLookup reads the Lease, and fills in all but Unrenewed. It has a time limit of its own.
type LeaseLookup func() (evidence.Lease, error)

// LeaseCollector reads the node's Lease while a pod waits for the kubelet. That shows whether the kubelet gets through
// to the API server. It is not safe for concurrent use.
type LeaseCollector struct {
	Lookup LeaseLookup
	// A request may outlast an inspection, and then serves the next.
	request try.One[leaseReading]

	last leaseReading
	// The last renewal was after notBefore and before notAfter, by the monotonic clock. These bound its age when the
	// node's clock is stepped. notBefore also moves on while the API server is away.
	notBefore, notAfter time.Time
	// reached is set once the API server has answered.
	reached bool
}

type leaseReading struct {
	lease           evidence.Lease
	err             error
	asked, answered time.Time
}

// Gather finds Node.Lease. It asks only once a renewal is due.
func (p *LeaseCollector) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if in.Node.APIStale {
		if p.reached {
			p.notBefore = time.Now()
		}
		return nil, nil
	}
	p.reached = true
	if !slices.ContainsFunc(in.Steps, waitsForKubelet) {
		return nil, nil
	}
	due := time.Since(p.last.asked) >= p.last.lease.Interval-p.last.lease.Unrenewed
	if due && p.request.Start(nil, p.read) {
		p.request.Wait(ctx)
	}
	latest, _ := p.request.Latest()
	if latest.err == nil && latest.asked.After(p.last.asked) {
		p.note(latest)
	}
	if latest.err != nil || time.Since(p.last.asked) > leaseStaleAfter {
		return nil, latest.err
	}
	lease := p.last.lease
	return func(to *evidence.Inspection) { to.Node.Lease = lease }, nil
}

func waitsForKubelet(s evidence.Snapshot) bool {
	return s.Pod.UID != "" && s.Call.IsZero() && !s.SkipCostlyCollectors
}

func (p *LeaseCollector) read() leaseReading {
	r := leaseReading{asked: time.Now()}
	r.lease, r.err = p.Lookup()
	r.answered = time.Now()
	return r
}

func (p *LeaseCollector) note(r leaseReading) {
	if !r.lease.Renewed.Equal(p.last.lease.Renewed) {
		if p.notAfter = r.answered; p.last.asked.After(p.notBefore) {
			p.notBefore = p.last.asked
		}
	}
	if !r.lease.Renewed.IsZero() {
		age := max(r.asked.Sub(r.lease.Renewed), r.asked.Sub(p.notAfter))
		r.lease.Unrenewed = max(0, min(age, r.asked.Sub(p.notBefore)))
	}
	p.last = r
}

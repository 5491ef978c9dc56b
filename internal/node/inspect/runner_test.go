package inspect

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

type collectorFunc func(context.Context, evidence.Inspection) (func(*evidence.Inspection), error)

func (f collectorFunc) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (func(*evidence.Inspection), error) {
	return f(ctx, in)
}

func TestStuckCollectorCostsOnlyItsOwnEvidence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release, tries, failures := make(chan struct{}), new(atomic.Int32), map[string]int{}
		stuck := collectorFunc(func(context.Context, evidence.Inspection) (func(*evidence.Inspection), error) {
			tries.Add(1)
			<-release
			return func(in *evidence.Inspection) { in.Node.Host.Kernel = "late" }, nil
		})
		first := collectorFunc(func(context.Context, evidence.Inspection) (func(*evidence.Inspection), error) {
			return func(in *evidence.Inspection) { in.Node.Runtime.Name = "containerd" }, nil
		})
		second := collectorFunc(func(_ context.Context, in evidence.Inspection) (func(*evidence.Inspection), error) {
			name := in.Node.Runtime.Name
			return func(in *evidence.Inspection) { in.Node.Runtime.Version = name + " 2" }, errors.New("some is missing")
		})
		r := NewRunner(proc.FS{}, func(collector string, _ time.Duration, failed bool) {
			if failed {
				failures[collector]++
			}
		}, Stage{time.Second, []Named{{"stuck", stuck}, {"first", first}}}, Stage{time.Second, []Named{{"second", second}}})

		began := time.Now()
		for range 3 {
			in := evidence.Inspection{Node: &evidence.Node{}}
			if r.Run(t.Context(), &in); in.Node.Runtime.Version != "containerd 2" || in.Node.Host.Kernel != "" {
				t.Errorf("the evidence is %+v", in.Node)
			}
		}
		if took := time.Since(began); tries.Load() != 1 || took != time.Second+overrun {
			t.Errorf("the stuck collector was tried %d times, and waited for for %s", tries.Load(), took)
		}
		if !maps.Equal(failures, map[string]int{"stuck": 3, "second": 3}) {
			t.Errorf("the failures are %v", failures)
		}
		if blocked := r.Blocked(); len(blocked) != 1 || !blocked["stuck"].Equal(began) {
			t.Errorf("blocked are %v", blocked)
		}
		close(release)
		if synctest.Wait(); len(r.Blocked()) != 0 {
			t.Errorf("blocked are still %v", r.Blocked())
		}
	})
}

type elasticFunc struct{ collectorFunc }

func (elasticFunc) MaxTime() time.Duration { return 5 * time.Second }

func TestOnlyACollectorThatWorksGetsMoreTimeOnASlowNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var needs time.Duration
		given := func(seconds *[]float64) collectorFunc {
			return func(ctx context.Context, _ evidence.Inspection) (func(*evidence.Inspection), error) {
				deadline, _ := ctx.Deadline()
				*seconds = append(*seconds, time.Until(deadline).Seconds())
				time.Sleep(min(needs, time.Until(deadline)))
				return nil, nil
			}
		}
		var works, waits []float64
		r := NewRunner(proc.FS{}, func(string, time.Duration, bool) {}, Stage{time.Second, []Named{{"works", elasticFunc{given(&works)}}, {"waits", given(&waits)}}})
		for _, needs = range []time.Duration{time.Minute, time.Minute, time.Minute, time.Minute, time.Millisecond, time.Millisecond} {
			r.Run(t.Context(), &evidence.Inspection{Node: &evidence.Node{}})
		}
		if !slices.Equal(works, []float64{1, 2, 4, 5, 5, 1}) || slices.Max(waits) != 1 {
			t.Errorf("the collector that works was given %v seconds, and the one that waits %v", works, waits)
		}
	})
}

func TestBackgroundEvidenceStandsWhileTheNextIsBlocked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release, tries := make(chan struct{}), new(atomic.Int32)
		defer close(release)
		co := inBackground(2*time.Second, collectorFunc(func(context.Context, evidence.Inspection) (func(*evidence.Inspection), error) {
			if tries.Add(1) > 1 {
				<-release
			}
			return func(in *evidence.Inspection) { in.Node.Host.Kernel = "seen" }, nil
		}))
		r := NewRunner(proc.FS{}, func(string, time.Duration, bool) {}, Stage{time.Second, []Named{{"slow", co}}})
		for _, c := range []struct {
			after, takes time.Duration
			want         string
		}{{0, 0, "seen"}, {time.Second, 0, "seen"}, {time.Second, time.Second, "seen"}, {staleAfter, time.Second, ""}} {
			time.Sleep(c.after)
			in, began := evidence.Inspection{Node: &evidence.Node{}}, time.Now()
			if r.Run(t.Context(), &in); in.Node.Host.Kernel != c.want || time.Since(began) != c.takes {
				t.Errorf("%+v: got %q in %s", c, in.Node.Host.Kernel, time.Since(began))
			}
		}
		if tries.Load() != 2 || len(r.Blocked()) != 1 {
			t.Errorf("it was tried %d times, and blocked are %v", tries.Load(), r.Blocked())
		}
	})
}

package pulls

import (
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestRetryIsMarkedInTheQueue(t *testing.T) {
	n := newNode(t)
	n.calling("first", "r.test/first")
	if got := n.inspect(n.failed("retry", "r.test/flaky", time.Second))[0]; got.Phase != evidence.PullInQueue || !got.Retry {
		t.Errorf("got %+v", got)
	}
}

func TestRetryInASnapshotNeedsATransferOfItsOwn(t *testing.T) {
	n := newNode(t)
	n.hidden = step.With(step.Lifecycle)
	retry, other := n.failed("retry", "r.test/flaky", time.Second), n.failed("other", "r.test/gone", time.Second)
	pull := n.begin()
	expect(t, n.after(time.Hour, retry)[0], "", 0, 0)

	pull.resolve("r.test/flaky", 10*mib).receive(0, mib)
	found := n.inspect(other, retry)
	expect(t, found[0], "", 0, 0)
	expect(t, found[1], evidence.PullDownloading, mib, 10*mib)
}

func TestPodThatBacksOffTakesNoPullFromItsTwin(t *testing.T) {
	n := newNode(t)
	n.hidden = step.With(step.Lifecycle)
	retry, twin := n.failed("retry", "r.test/app", time.Second), n.waiting("twin", "r.test/app")
	n.begin().resolve("r.test/app", 10*mib).receive(0, mib)
	found := n.inspect(retry, twin)
	expect(t, found[0], "", 0, 0)
	expect(t, found[1], evidence.PullDownloading, mib, 10*mib)
}

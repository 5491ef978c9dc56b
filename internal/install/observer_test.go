package install

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/relay/control"
)

func TestTheProxyIsRemovedOnlyWhenKnownToBeIdle(t *testing.T) {
	serving := control.State{PID: 1, Role: control.Serving}
	if err := checkIdle([]control.State{serving}); err != nil {
		t.Error(err)
	}
	for _, other := range []control.State{
		{PID: 2, Role: control.Silent},
		{PID: 2, Role: control.Draining},
		{PID: 2, Role: control.Serving, Calls: []string{"ExecSync"}},
	} {
		if checkIdle([]control.State{serving, other}) == nil {
			t.Errorf("%+v counts as idle", other)
		}
	}
}

func TestARefusalListsTheCallsOfAnyRelay(t *testing.T) {
	err := checkIdle([]control.State{{PID: 1, Role: control.Draining}, {PID: 2, Role: control.Draining, Calls: []string{"ExecSync"}}})
	if err == nil || !strings.Contains(err.Error(), "ExecSync") {
		t.Errorf("got %v", err)
	}
}

// unnoticedDeadline is a context between its deadline and the moment at which its timer fires.
type unnoticedDeadline struct {
	context.Context
	passed time.Time
}

func (c unnoticedDeadline) Deadline() (time.Time, bool) { return c.passed, true }

func TestPollIgnoresACheckBegunPastItsDeadline(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	answers := []error{errors.New("still finishing ExecSync"), errors.New("no answer"), errors.New("no answer")}
	err := poll(unnoticedDeadline{ctx, time.Now()}, time.Minute, func(context.Context) error {
		answer := answers[0]
		if len(answers) == 1 {
			cancel()
		} else {
			answers = answers[1:]
		}
		return answer
	})
	if err == nil || !strings.Contains(err.Error(), "ExecSync") {
		t.Errorf("got %v", err)
	}
}

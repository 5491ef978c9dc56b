package install

import (
	"testing"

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

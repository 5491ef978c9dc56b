package host

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestSigtermThatIsStillPendingWasNotHandled(t *testing.T) {
	const term = proc.Signals(1) << (unix.SIGTERM - 1)
	for name, c := range map[string]struct {
		status proc.Status
		want   evidence.Disposition
	}{
		"its handler has run":         {proc.Status{Caught: term}, evidence.SignalCaught},
		"frozen before its handler":   {proc.Status{Caught: term, Pending: term}, evidence.SignalPending},
		"has read it from a signalfd": {proc.Status{Blocked: term}, evidence.SignalBlocked},
		"blocks and never reads it":   {proc.Status{Blocked: term, Pending: term}, evidence.SignalPending},
		"another signal is pending":   {proc.Status{Caught: term, Pending: term << 1}, evidence.SignalCaught},
	} {
		if got := sigtermDisposition([]thread{{Thread: proc.Thread{Status: c.status}}}); got != c.want {
			t.Errorf("%s: got disposition %d, want %d", name, got, c.want)
		}
	}
}

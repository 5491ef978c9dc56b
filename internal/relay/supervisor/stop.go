package supervisor

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/relay/control"
)

const (
	// stopGrace is how long a stopping relay keeps serving while it waits for a moment with no call in flight.
	stopGrace = 5 * time.Second
	// stopDrain is how long it then waits for calls. During a restart nobody serves meanwhile.
	stopDrain = 750 * time.Millisecond
	pollPause = 20 * time.Millisecond
)

// stop ends this relay and all older ones.
func (s *supervisor) stop() {
	s.setRole(control.Stopping)
	s.awaitIdle()
	s.running.Go(s.stopPredecessors)
	// The observer flushes while the relay drains, so that a restart waits for the longer of the two.
	s.monitor.terminate()
	ctx, cancel := context.WithTimeout(context.Background(), stopDrain)
	defer cancel()
	s.sockets.unlink(s.cfg)
	_ = s.relay.Drain(ctx)
	if calls := s.calls(); len(calls) > 0 {
		s.Log.Warn("stopping with calls in flight; they fail", "calls", calls)
	}
	defer context.AfterFunc(ctx, s.monitor.skipFlush)()
	s.close()
}

// awaitIdle waits until no call is in flight. New calls are still accepted: refusing them would fail many to save one.
func (s *supervisor) awaitIdle() {
	ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	for logged := false; s.busy(ctx); logged = true {
		if !logged {
			s.Log.Info("stopping once no call is in flight; a second signal stops at once", "limit", stopGrace)
		}
		select {
		case <-time.After(pollPause):
		case <-ctx.Done():
			return
		case <-s.stops:
			return
		}
	}
}

func (s *supervisor) busy(ctx context.Context) bool {
	relays, _ := s.dir.Relays(ctx)
	return slices.ContainsFunc(relays, hasCalls) || len(s.relay.Calls()) > 0
}

func hasCalls(relay control.State) bool { return len(relay.Calls) > 0 }

func (s *supervisor) stopPredecessors() {
	ctx, cancel := context.WithTimeout(context.Background(), stopDrain)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(pollPause) {
		relays, _ := s.dir.Relays(ctx)
		left := false
		for _, relay := range relays {
			switch relay.Role {
			case control.Draining:
				left = true
				_, _ = s.dir.Ask(ctx, relay.PID, control.Request{Op: control.Stop})
			case control.Silent:
				s.Log.Warn("an older relay does not answer, and stays behind", "pid", relay.PID)
			}
		}
		if !left {
			return
		}
	}
}

// drain finishes the calls of a relay that has been replaced, however long they take, unless it is told to stop.
// With forward set, a signal is meant for the successor, which then stops this relay.
func (s *supervisor) drain(forward bool) {
	s.monitor.terminate()
	s.sockets.close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	drained := make(chan struct{})
	s.running.Go(func() {
		defer close(drained)
		_ = s.relay.Drain(ctx)
	})
	for waiting := true; waiting; {
		select {
		case <-drained:
			waiting = false
		case <-s.stopOrdered.Done():
			s.monitor.skipFlush()
			waiting = false
		case sig := <-s.stops:
			s.stopAsked = true
			waiting = forward && s.signalSuccessor(sig)
		case sig := <-s.hangups:
			_ = forward && s.signalSuccessor(sig)
		}
	}
	cancel()
	s.close()
}

// forwardSignals keeps the original process alive for a shell or an init system other than systemd that waits on it. It passes
// signals to the relay that serves, and ends when none does.
func (s *supervisor) forwardSignals() error {
	pause := time.Second
	// Relays are asked one by one, so one pass can miss a hand-over between two of them.
	for misses := 0; misses < 2; {
		if _, ok := s.successor(); ok {
			misses = 0
		} else {
			misses++
		}
		if s.stopAsked || misses > 0 {
			pause = pollPause
		}
		select {
		case sig := <-s.stops:
			s.stopAsked = true
			s.signalSuccessor(sig)
		case sig := <-s.hangups:
			s.signalSuccessor(sig)
		case <-time.After(pause):
			pause = time.Second
		}
		// As PID 1 of a container, this process is the parent of every successor.
		for pid := 1; pid > 0; {
			pid, _ = unix.Wait4(-1, nil, unix.WNOHANG, nil)
		}
	}
	if s.stopAsked {
		return nil
	}
	return errors.New("the relay that took over from this process has ended")
}

func (s *supervisor) successor() (control.State, bool) {
	relays, _ := s.dir.Relays(context.Background())
	for _, role := range []control.Role{control.Serving, control.Stopping, control.Starting, control.Silent} {
		if relay, ok := control.Find(relays, role); ok {
			return relay, true
		}
	}
	return control.State{}, false
}

func (s *supervisor) signalSuccessor(sig os.Signal) bool {
	relay, ok := s.successor()
	return ok && unix.Kill(relay.PID, sig.(unix.Signal)) == nil
}

package proxy

import (
	"context"
	"flag"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"pgregory.net/rapid"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/relay/feed"
	"github.com/crilens/crilens/internal/text/safetext"
)

const cutMessage = "crilens cut StartContainer after 5s"

func TestPollsAndStreamsCannotBeCut(t *testing.T) {
	for _, method := range []string{paths["poll"], paths["stream"], futureMethod} {
		calls := make(chan held, 1)
		r := newRig(t, Options{}, hold(calls))
		done := r.start(t.Context(), method, nil)
		call := receive(t, "the call", calls)
		r.read(t, feed.Cut{ID: r.inFlight(t).ID, Message: cutMessage})
		call.finish <- echo
		if err := receive(t, "the answer", done).err; err != nil {
			t.Errorf("%s: %v", method, err)
		}
	}
}

func TestACutsMessageIsBoundedAndHarmless(t *testing.T) {
	calls := make(chan held, 1)
	r := newRig(t, Options{}, hold(calls))
	done := r.start(t.Context(), paths["lifecycle"], nil)
	receive(t, "the call", calls)
	r.read(t, feed.Cut{ID: r.inFlight(t).ID, Message: strings.Repeat("cut\x1b[2J\n", 10_000)})
	if text := status.Convert(receive(t, "the cut", done).err).Message(); !strings.HasPrefix(text, "cut?[2J ") || len(text) > safetext.MaxMessage {
		t.Errorf("the caller got %d bytes: %.40q", len(text), text)
	}
}

// An ending is one of the three things that can end a call.
type ending string

const (
	byReply  ending = "reply"
	byCut    ending = "cut"
	byCancel ending = "cancellation"
)

// outcomeOf says what the caller can tell from its result alone.
func outcomeOf(got result) step.Outcome {
	switch s := status.Convert(got.err); {
	case s.Code() == codes.OK:
		return step.OK
	case s.Code() == codes.DeadlineExceeded && s.Message() == cutMessage:
		return step.Cut
	case s.Code() == codes.DeadlineExceeded:
		return step.Timeout
	case s.Code() == codes.Canceled:
		return step.Canceled
	}
	return step.Error
}

// The first of the endings race, some microseconds apart. The rest come when the call is over.
func TestEachCallHasOneOutcomeAndItIsTheCallers(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == seed.DefValue {
		must(t, seed.Value.Set("1"))
	}
	calls := make(chan held, 1)
	r := newRig(t, Options{}, hold(calls))
	seen := map[step.Outcome]bool{}
	rapid.Check(t, func(t *rapid.T) {
		for range 5 {
			seen[r.endInAnyOrder(t, calls)] = true
		}
	})
	if len(seen) != 5 {
		t.Errorf("the calls ended only as %v", seen)
	}
}

func (r *rig) endInAnyOrder(t *rapid.T, calls chan held) step.Outcome {
	order := rapid.Permutation([]ending{byReply, byCut, byCancel}).Draw(t, "order")
	racing := rapid.IntRange(1, len(order)).Draw(t, "racing")
	code := rapid.SampledFrom([]codes.Code{codes.OK, codes.Unknown, codes.Canceled, codes.DeadlineExceeded}).Draw(t, "code")
	reply := result{err: status.Error(code, "the runtime's own")}

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	done := r.start(ctx, paths["lifecycle"], []byte("payload"))
	call := receive(t, "the call", calls)
	id := r.inFlight(t).ID
	var cutErr error
	var duringCut feed.Batch
	act := map[ending]func(){
		byCancel: cancel,
		byCut:    func() { duringCut, cutErr = r.feed.Read([]feed.Cut{{ID: id, Message: cutMessage}}) },
		byReply: func() {
			if code == codes.OK {
				call.finish <- echo
			} else {
				call.finish <- fail(reply.err)
			}
		},
	}
	outcomes := map[ending]step.Outcome{byReply: outcomeOf(reply), byCut: step.Cut, byCancel: step.Canceled}

	possible := map[step.Outcome]bool{}
	var race sync.WaitGroup
	cancelRaced := false
	for _, e := range order[:racing] {
		delay := time.Duration(rapid.IntRange(0, 300).Draw(t, "delay")) * time.Microsecond
		possible[outcomes[e]], cancelRaced = true, cancelRaced || e == byCancel && racing > 1
		race.Go(func() {
			for began := time.Now(); time.Since(began) < delay; { // a sleep would last a millisecond
			}
			act[e]()
		})
	}
	race.Wait()
	got := receive(t, "the caller's result", done)
	receive(t, "the runtime to be let go", call.ctx.Done())
	eventually(t, "the call has left the table", func() bool { return len(r.relay.Calls()) == 0 })
	for _, e := range order[racing:] {
		act[e]()
	}
	must(t, cutErr)

	ends := append(duringCut.Changes, r.read(t).Changes...)
	if len(ends) != 1 || ends[0].Call.ID != id || ends[0].Call.End == nil {
		t.Fatalf("the feed has %+v, not one end of call %d", ends, id)
	}
	end, outcome := ends[0].Call.End, outcomeOf(got)
	switch {
	case !possible[outcome] || !possible[end.Outcome]:
		t.Fatalf("the caller got %v and the feed says %+v, after %v", got.err, end, order[:racing])
	case outcome == step.OK && string(got.reply) != "payload":
		t.Fatalf("the caller got a success with the reply %q", got.reply)
	case cancelRaced && outcome == step.Canceled:
		// An answer and a cancellation can pass each other in the socket, which no relay can know.
	case end.Outcome != outcome || codes.Code(end.Code) != status.Code(got.err):
		t.Fatalf("the caller got %v, and the feed says %+v", got.err, end)
	}
	return outcome
}

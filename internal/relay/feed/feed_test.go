package feed

import (
	"bufio"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"pgregory.net/rapid"

	"github.com/crilens/crilens/internal/pod/step"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	lifecycle = step.Call{Method: step.StartContainer, Target: &step.Target{Pod: "web-0"}}
	poll      = step.Call{Method: step.ListPodSandbox}
	ok        = step.End{Outcome: step.OK}
)

// tester is what testing.T and rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

type observer struct {
	*Reader
	t    tester
	conn net.Conn
	// leave returns when the table has seen the observer go.
	leave func()
}

func connect(t tester, table *Table) observer {
	near, far := net.Pipe()
	served := make(chan struct{})
	go func() {
		defer close(served)
		defer far.Close()
		table.Serve(far)
	}()
	o := observer{NewReader(7, near), t, near, func() { _ = near.Close(); <-served }}
	t.Cleanup(o.leave)
	return o
}

func (o observer) read(cuts ...Cut) Batch {
	o.t.Helper()
	batch, err := o.Read(cuts)
	if err != nil {
		o.t.Fatalf("%v", err)
	}
	return batch
}

// story writes +1 for the beginning of call 1 and -1 for its end, with r for replayed and ? for lost.
func story(changes []step.Change) string {
	var words []string
	for _, c := range changes {
		word := fmt.Sprint("+", c.Key.ID)
		if c.Call.End != nil {
			word = fmt.Sprint("-", c.Key.ID)
		}
		if c.Replayed {
			word += "r"
		}
		if c.Lost {
			word += "?"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func (o observer) expect(want string) Batch {
	o.t.Helper()
	batch := o.read()
	if got := story(batch.Changes); got != want {
		o.t.Fatalf("read %q, want %q", got, want)
	}
	return batch
}

// begin lets a moment of a synctest bubble's time pass first, so that calls have an order.
func begin(table *Table, c step.Call) *Flight {
	time.Sleep(time.Millisecond)
	return table.Begin(c, nil)
}

func finish(table *Table, f *Flight, end step.End) {
	time.Sleep(time.Millisecond)
	table.Finish(f, end)
}

func TestEachReadBringsWhatChangedInOrderOfTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		o := connect(t, table)
		o.expect("")
		first := begin(table, lifecycle)
		o.expect("+1")
		o.expect("")
		second := begin(table, lifecycle)
		begin(table, lifecycle)
		finish(table, second, ok)
		finish(table, first, step.End{Outcome: step.Error, Code: uint32(codes.Unknown), Error: "no"})
		last := o.expect("+2 +3 -2 -1").Changes[3]
		if last.Key != (step.CallKey{Relay: 7, ID: 1}) || last.Call.Target.Pod != "web-0" || last.Call.End.Error != "no" || !last.At.Equal(time.Now()) {
			t.Errorf("the end is %+v, %+v", last, last.Call.End)
		}
		if got := story(o.Close()); got != "-3?" {
			t.Errorf("when the relay went away: %q", got)
		}
	})
}

func TestANewObserverGetsTrueAgesAndKnowsWhatWasReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		begin(table, lifecycle)
		began := time.Now()
		old := connect(t, table)
		finish(table, begin(table, lifecycle), ok)
		old.expect("+1 +2 -2")
		finish(table, begin(table, lifecycle), ok)
		old.expect("+3 -3") // it dies before it has confirmed this one
		old.leave()

		time.Sleep(time.Hour)
		batch := connect(t, table).expect("+1 +2r -2r +3 -3")
		if at := batch.Changes[0].At; !at.Equal(began) || batch.Missed != 0 {
			t.Errorf("the hanging call began at %v, not %v; %d missed", at, began, batch.Missed)
		}
	})
}

func TestAnObserverThatFellBehindTheRingIsLeftWithNoFalseHang(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		o := connect(t, table)
		ended, hanging := begin(table, lifecycle), begin(table, lifecycle)
		o.expect("+1 +2")
		finish(table, ended, ok)
		for range ringSize + 9 {
			finish(table, begin(table, lifecycle), ok)
		}

		batch := o.read()
		lost := slices.DeleteFunc(slices.Clone(batch.Changes), func(c step.Change) bool { return !c.Lost })
		if story(lost) != "-1?" || batch.Missed != 10 || len(batch.Changes) != 2*ringSize+1 {
			t.Errorf("lost %q, missed %d, %d changes", story(lost), batch.Missed, len(batch.Changes))
		}
		finish(table, hanging, ok)
		if missed := o.expect("-2").Missed; missed != 0 || len(table.ring) != ringSize {
			t.Errorf("%d missed again; the ring has %d", missed, len(table.ring))
		}
	})
}

func TestOnlyOrdinaryPollsAreCountedRatherThanListed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		o := connect(t, table)
		finish(table, begin(table, poll), ok)
		finish(table, begin(table, poll), ok)
		want := step.Tally{Method: step.ListPodSandbox, Outcome: step.OK, Sum: 2 * time.Millisecond}
		want.Buckets[0] = 2
		if b := o.expect(""); !slices.Equal(b.Tallies, []step.Tally{want}) || !b.Relist.Equal(time.Now().Add(-time.Millisecond)) {
			t.Errorf("tallies %+v, relist %v", b.Tallies, b.Relist)
		}

		slow := begin(table, poll)
		time.Sleep(quickPoll)
		finish(table, slow, ok)
		finish(table, begin(table, poll), step.End{Outcome: step.Error, Code: uint32(codes.Unavailable)})
		finish(table, begin(table, step.Call{Method: step.ExecSync, Target: &step.Target{}}), ok) // a hook
		shown := begin(table, poll)
		o.expect("+3 -3 +4 -4 +5 -5 +6")
		finish(table, shown, ok)
		if b := o.expect("-6"); len(b.Tallies) != 0 {
			t.Errorf("listed calls were also counted: %+v", b.Tallies)
		}
	})
}

func TestBucketsIncludeTheirUpperBound(t *testing.T) {
	for d, bucket := range map[time.Duration]int{0: 0, time.Second: 5, time.Second + 1: 6, time.Hour: len(step.Bounds) - 1, 2 * time.Hour: len(step.Bounds)} {
		var tally step.Tally
		if tally.Add(d); tally.Buckets[bucket] != 1 {
			t.Errorf("%v is counted as %v", d, tally.Buckets)
		}
	}
}

func TestACutReachesOnlyItsCallInFlight(t *testing.T) {
	table := NewTable()
	var cut []string
	cuttable := func() *Flight { return table.Begin(lifecycle, func(message string) { cut = append(cut, message) }) }
	table.Finish(cuttable(), ok)
	cuttable()
	cuttable()
	table.Begin(poll, nil)
	o := connect(t, table)
	o.read(Cut{1, "finished"}, Cut{2, "hanging"}, Cut{4, "a poll"}, Cut{5, "not begun"})
	cuttable()
	if o.read(); !slices.Equal(cut, []string{"hanging"}) {
		t.Errorf("cut %q", cut)
	}
}

func TestManyLongCutsAllArrive(t *testing.T) {
	table := NewTable()
	var cuts []Cut
	arrived := 0
	message := strings.Repeat("<", 4000) // JSON spends six bytes on each
	for range maxCuts + 1 {
		cuts = append(cuts, Cut{table.Begin(lifecycle, func(string) { arrived++ }).call.ID, message})
	}
	o := connect(t, table)
	o.read(cuts...)
	if o.read(); arrived != len(cuts) {
		t.Errorf("%d of %d cuts arrived", arrived, len(cuts))
	}
}

func TestTheRelayKnowsWhetherItsObserverKeepsUp(t *testing.T) {
	table := NewTable()
	table.Finish(table.Begin(lifecycle, nil), ok)
	if table.Unread() || !table.LastRead(0).IsZero() {
		t.Error("with no observer there is nobody to wait for")
	}
	o := connect(t, table) // the peer of a pipe has PID 0
	if o.read(); !table.Unread() || table.LastRead(0).IsZero() {
		t.Error("a call that was sent is not yet confirmed")
	}
	if o.read(); table.Unread() {
		t.Error("the next read confirms it")
	}
	if o.leave(); !table.LastRead(0).IsZero() {
		t.Error("an observer that left is remembered")
	}
}

func TestAPeerIsListedUntilItsLastConnectionCloses(t *testing.T) {
	table := NewTable()
	o := connect(t, table)
	first, second := table.Connected(42), table.Connected(42)
	first()
	first()
	if peers := o.read().Peers; !slices.Equal(peers, []int{42}) {
		t.Errorf("with one connection left: %v", peers)
	}
	if second(); len(o.read().Peers) != 0 {
		t.Error("the peer is still listed")
	}
}

// script is the other end of a connection, which says its lines whatever it is told.
type script struct {
	io.Reader
	io.Writer
}

func TestAnotherVersionIsNamedAndCutsNothing(t *testing.T) {
	for _, line := range []string{`{"version":2,"cuts":[{"id":1}]}`, `{"from":"reshaped","version":2}`} {
		table := NewTable()
		table.Begin(lifecycle, func(string) { t.Errorf("%s cut a call", line) })
		var answer strings.Builder
		table.serve(1, script{strings.NewReader(line + "\n"), &answer})
		if !strings.HasPrefix(answer.String(), `{"version":1,`) || strings.Contains(answer.String(), "web-0") {
			t.Errorf("the answer to %s is %q", line, answer.String())
		}
	}
	for _, line := range []string{`{"version":2}`, `{"cursor":"reshaped","version":2}`} {
		if _, err := NewReader(1, script{strings.NewReader(line), io.Discard}).Read(nil); !errors.Is(err, ErrVersion) {
			t.Errorf("reading %s: %v", line, err)
		}
	}
}

// An observer reads the relay of the release before, so these names must stay; and that of a later one, after a rollback.
func TestVersionOneIsReadWithFieldsFromTheFuture(t *testing.T) {
	const line = `{"version":1,"uptime":9000,"cursor":{"begun":2,"finished":1},"whole":true,"future":[1],"peers":[42],"missed":3,` +
		`"inFlight":[{"id":2,"method":"PullImage","start":3000,"target":{"namespace":"shop","pod":"web-0","uid":"u","image":"app","future":1}}],` +
		`"finished":[{"id":1,"method":"RunPodSandbox","start":1000,"end":{"at":2000,"outcome":"ok","made":"s1"}}],"replayed":1}`
	var asked strings.Builder
	r := NewReader(1, script{strings.NewReader(line + "\n" + line), &asked})
	b, err := r.Read(nil)
	if err != nil || story(b.Changes) != "+1r -1r +2" || b.Changes[1].Call.End.Made != "s1" || b.Changes[2].Call.Target.Image != "app" || b.Missed != 3 {
		t.Fatalf("read %+v, error %v", b, err)
	}
	_, _ = r.Read([]Cut{{2, "why"}})
	if want := `{"version":1}` + "\n" + `{"version":1,"from":{"begun":2,"finished":1},"cuts":[{"id":2,"message":"why"}]}` + "\n"; asked.String() != want {
		t.Errorf("the requests are %s", asked.String())
	}
}

func TestAnEndlessRequestEndsOnlyItsConnection(t *testing.T) {
	table := NewTable()
	bad := connect(t, table)
	if _, err := bad.conn.Write(make([]byte, maxRequest+bufio.MaxScanTokenSize)); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("writing past the limit: %v", err)
	}
	connect(t, table).expect("")
}

// Observers come, read and go, and fall behind the ring, while calls begin and end.
func TestEveryObserverAgreesWithTheTable(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == seed.DefValue {
		_ = seed.Value.Set("1")
	}
	rapid.Check(t, func(t *rapid.T) {
		table := NewTable()
		table.capacity = 8
		var flights []*Flight
		type belief struct {
			observer
			open, seen map[uint64]bool
		}
		fresh := func() belief { return belief{connect(t, table), map[uint64]bool{}, map[uint64]bool{}} }
		beliefs := []belief{fresh(), fresh()}
		t.Repeat(map[string]func(*rapid.T){
			"begin": func(t *rapid.T) {
				flights = append(flights, table.Begin(rapid.SampledFrom([]step.Call{lifecycle, poll}).Draw(t, "call"), nil))
			},
			"finish": func(t *rapid.T) {
				if len(flights) > 0 {
					i := rapid.IntRange(0, len(flights)-1).Draw(t, "flight")
					table.Finish(flights[i], ok)
					flights = slices.Delete(flights, i, i+1)
				}
			},
			"burst": func(t *rapid.T) {
				for range rapid.IntRange(1, table.capacity+2).Draw(t, "calls") {
					table.Finish(table.Begin(lifecycle, nil), ok)
				}
			},
			"replace": func(t *rapid.T) {
				i := rapid.IntRange(0, 1).Draw(t, "observer")
				beliefs[i].leave()
				beliefs[i] = fresh()
			},
			"read": func(t *rapid.T) {
				b := beliefs[rapid.IntRange(0, 1).Draw(t, "observer")]
				for _, c := range b.read().Changes {
					switch id := c.Key.ID; {
					case c.Call.End == nil && !b.seen[id]:
						b.open[id], b.seen[id] = true, true
					case c.Call.End != nil && b.open[id]:
						delete(b.open, id)
					default:
						t.Fatalf("%s is out of turn", story([]step.Change{c}))
					}
				}
				if len(b.open) != len(flights) || slices.ContainsFunc(flights, func(f *Flight) bool { return !b.open[f.call.ID] }) {
					t.Fatalf("the observer has %v in flight, and the table %d calls", b.open, len(flights))
				}
			},
		})
	})
}

func TestProbeThatReturnsInTimeIsOnlyCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, probe := NewTable(), step.Call{Method: step.ExecSync, Target: &step.Target{Granted: 3 * time.Second}}
		o := connect(t, table)
		o.expect("")
		for _, took := range []time.Duration{2 * time.Second, 4 * time.Second} {
			flight := begin(table, probe)
			time.Sleep(took)
			finish(table, flight, ok)
		}
		if b := o.expect("+2 -2"); len(b.Tallies) != 1 || b.Tallies[0].Sum.Round(time.Second) != 2*time.Second {
			t.Errorf("counted %+v", b.Tallies)
		}
	})
}

package feed

import (
	"bytes"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/pod/step"
)

// busyTable has calls 1 and 2 in flight, and a ring that has wrapped.
func busyTable(cut func(string)) *Table {
	table := NewTable()
	table.capacity = 4
	table.Begin(lifecycle, nil)
	table.Begin(lifecycle, cut)
	for range table.capacity + 2 {
		table.Finish(table.Begin(lifecycle, nil), ok)
	}
	table.Finish(table.Begin(poll, nil), ok)
	return table
}

// FuzzRequests checks that nothing said on one connection spoils the table for the next observer.
func FuzzRequests(f *testing.F) {
	for _, seed := range []string{
		`{"version":1}` + "\n" + `{"version":1,"from":{"begun":9,"finished":6},"cuts":[{"id":2,"message":"why"},{"id":1}]}`,
		`{"version":1,"from":{"begun":18446744073709551615,"finished":18446744073709551615}}`,
		`{"version":1,"from":{"finished":1}}`, `{"version":1,"from":{"finished":-1}}`,
		`{"version":2}`, `null`, "\n", "\x00\xff", strings.Repeat("[", 20_000),
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, requests []byte) {
		table := busyTable(func(string) {})
		var answers bytes.Buffer
		table.serve(1, script{bytes.NewReader(requests), &answers})
		for line := range bytes.Lines(answers.Bytes()) {
			var s state
			if err := json.Unmarshal(line, &s); err != nil || len(s.Finished) > table.capacity || s.Replayed < 0 || s.Replayed > len(s.Finished) {
				t.Fatalf("the answer %s: %v", line, err)
			}
		}
		o := connect(t, table)
		o.read()
		if open := story(o.Close()); open != "-1? -2?" && open != "-2? -1?" {
			t.Errorf("the next observer is left with %q", open)
		}
	})
}

// FuzzStates checks that whatever a relay says, each call that begins also ends.
func FuzzStates(f *testing.F) {
	var real bytes.Buffer
	busyTable(nil).serve(1, script{strings.NewReader(`{"version":1}` + "\n" + `{"version":1,"from":{"finished":1}}`), &real})
	f.Add(real.Bytes())
	for _, seed := range []string{
		`{"version":1,"inFlight":[{"id":1,"start":5,"end":{}}]}` + "\n" + `{"version":1,"whole":true,"uptime":1}`,
		`{"version":1,"finished":[{"id":1},{"id":2,"start":9,"end":{"at":3}},{"id":2,"end":{}}],"replayed":-4}`,
		`{"version":1,"uptime":-9223372036854775808,"relist":9223372036854775807,"inFlight":[{"id":1},{"id":1}]}`,
		`{"version":1,"inFlight":[{"target":{"span":{"trace":"zz"}}}]}`, `{"version":2}`, `null`, `{"version":1,"tallies":[{"buckets":[1]}]}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, states []byte) {
		r := NewReader(1, script{bytes.NewReader(states), io.Discard})
		var changes []step.Change
		for batch, err := r.Read(nil); err == nil; batch, err = r.Read(nil) {
			changes = append(changes, batch.Changes...)
		}
		open := map[step.CallKey]int{}
		for _, c := range slices.Concat(changes, r.Close()) {
			if c.Call.End == nil {
				open[c.Key]++
			} else if open[c.Key]--; open[c.Key] < 0 {
				t.Fatalf("call %d ends without having begun: %s", c.Key.ID, story(changes))
			}
		}
		for key, count := range open {
			if count != 0 {
				t.Fatalf("call %d never ends: %s", key.ID, story(changes))
			}
		}
	})
}

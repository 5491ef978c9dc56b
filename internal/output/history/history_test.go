package history

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

var night = time.Date(2026, 3, 1, 2, 0, 0, 0, time.UTC)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// record is of a pod whose sandbox began n minutes into the night, and hung for 40 s.
func record(n int) Record {
	since := night.Add(time.Duration(n) * time.Minute)
	return Record{
		Node: "node-1", State: "starting",
		SlowStep: view.SlowStep{
			Ref: view.PodRef{Namespace: "shop", Name: fmt.Sprint("web-", n), UID: fmt.Sprint("uid-", n)}, Source: view.Proxy,
			Step: step.RunPodSandbox, Since: since, Seconds: 40, Attempts: 1, BudgetSeconds: 30, Outcome: step.OK,
			Cause: view.Cause{Code: "cni-hung", Summary: `CNI plugin bridge said ,"timeline":[ and hung`, Evidence: []view.Fact{
				{Text: "bridge (4121) waits for the lock on /run/cni/lock", PID: 4121, Path: "/run/cni/lock"},
			}},
		},
		Timeline: []view.Step{
			{Step: step.KubeletWait, Start: since.Add(-time.Second), Seconds: 1, Outcome: step.OK},
			{Step: step.RunPodSandbox, Start: since, Seconds: 40, Outcome: step.OK},
		},
	}
}

func quietWriter(dir string, maxSize int64) *Writer {
	return NewWriter(dir, maxSize, slog.New(slog.DiscardHandler), func() {})
}

func write(t testing.TB, dir string, maxSize int64, records ...Record) {
	t.Helper()
	w := quietWriter(dir, maxSize)
	for _, r := range records {
		w.Add(r)
	}
	w.Close(time.Hour)
	must(t, w.Err())
}

func read(t testing.TB, dir string, q Query) view.History {
	t.Helper()
	h, err := Read(t.Context(), dir, q)
	must(t, err)
	return h
}

func names(h view.History) (all []string) {
	for _, s := range h.Steps {
		all = append(all, s.Ref.Name)
	}
	return all
}

func TestARecordIsReadBackAndOnlyByItsOwner(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "crilens")
	write(t, dir, 1<<20)
	if _, err := os.Stat(dir); err == nil || len(read(t, dir, Query{}).Steps) != 0 {
		t.Fatal("a writer without a record made the folder")
	}
	write(t, dir, 1<<20, record(1), record(10))
	for _, name := range []string{"web-1", "shop/web-1", "uid-1"} {
		pods, notes, err := Find(t.Context(), dir, name)
		if err != nil || notes != nil || len(pods) != 1 || !reflect.DeepEqual(pods[0].Last, record(1)) {
			t.Errorf("%s: got %+v, %q, %v", name, pods, notes, err)
		}
	}
	for _, name := range []string{"web", "other/web-1", "shop", "node-1"} {
		if pods, _, _ := Find(t.Context(), dir, name); pods != nil {
			t.Errorf("%s: got %+v", name, pods)
		}
	}
	for _, path := range []string{dir, filepath.Join(dir, currentFile)} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s is open to others: %v, %v", path, info.Mode(), err)
		}
	}
}

func TestRecordsOfOneStepAreJoined(t *testing.T) {
	at := func(name step.Name, since, seconds float64, outcome step.Outcome, code view.Code) Record {
		r := record(0)
		r.Step, r.Since, r.Seconds, r.Outcome, r.Cause.Code = name, night.Add(time.Duration(since*1e9)), seconds, outcome, code
		return r
	}
	id := func(id step.ID, r Record) Record {
		r.ID = id
		return r
	}
	const sandbox = step.RunPodSandbox
	for name, c := range map[string]struct {
		records []Record
		want    string
	}{
		"it ends":               {[]Record{at(sandbox, 0, 30, "", "unknown"), at(sandbox, 0, 90, "ok", "cni-hung")}, "RunPodSandbox 90 ok cni-hung;"},
		"the power goes":        {[]Record{at(sandbox, 0, 30, "", "cni-hung"), at(sandbox, 0, 60, "", "cni-hung")}, "RunPodSandbox 60  cni-hung;"},
		"anew after a reboot":   {[]Record{at(sandbox, 0, 30, "", "cni-hung"), at(sandbox, 99, 40, "ok", "unknown")}, "RunPodSandbox 30  cni-hung;RunPodSandbox 40 ok unknown;"},
		"the old observer lags": {[]Record{at(sandbox, 0.1, 90, "ok", "cni-hung"), at(sandbox, 0, 89, "", "cni-hung")}, "RunPodSandbox 90 ok cni-hung;"},
		"a new one knows less":  {[]Record{at(sandbox, 0, 30, "", "cni-hung"), at(sandbox, 10, 80, "ok", "unknown")}, "RunPodSandbox 90 ok cni-hung;"},
		"a wait is renamed":     {[]Record{at(step.KubeletWait, 0, 60, "", "unknown"), at(step.VolumeSetup, 0, 200, "ok", "csi-hung")}, "VolumeSetup 200 ok csi-hung;"},
		"a cause is taken back": {
			[]Record{id("a", at(step.KubeletWait, 0, 60, "", "kubelet-stalled")), id("a", at(step.KubeletWait, 0, 90, "", "unknown"))}, "KubeletWait 90  unknown;",
		},
		"a step is renamed": {
			[]Record{id("a", at(step.KubeletWait, 0, 60, "", "unknown")), id("a", at(step.PullImage, 1, 89, "ok", "pull-stalled"))}, "PullImage 90 ok pull-stalled;",
		},
		"two probes overlap": {
			[]Record{id("a", at(step.ExecSync, 0, 30, "", "unknown")), id("b", at(step.ExecSync, 1, 40, "ok", "unknown"))}, "ExecSync 30  unknown;ExecSync 40 ok unknown;",
		},
		"it outlasts a switch of mode": {
			[]Record{id("a", at(sandbox, 0, 111, "", "cni-hung")), id("b", at(sandbox, 0.4, 145, "", "cni-hung")), id("c", at(sandbox, 0, 173, "ok", "cni-hung"))},
			"RunPodSandbox 173 ok cni-hung;",
		},
		"it is made anew, with an ID": {
			[]Record{id("a", at(sandbox, 0, 30, "", "cni-hung")), id("b", at(sandbox, 99, 40, "ok", "unknown"))}, "RunPodSandbox 30  cni-hung;RunPodSandbox 40 ok unknown;",
		},
		"an upgrade brings IDs": {
			[]Record{at(sandbox, 0, 30, "", "cni-hung"), id("a", at(sandbox, 0, 40, "", "cni-hung")), at(sandbox, 0, 35, "", "cni-hung"), id("a", at(sandbox, 0, 50, "ok", "cni-hung"))},
			"RunPodSandbox 50 ok cni-hung;",
		},
		"one wait follows another": {
			[]Record{at(step.VolumeSetup, 0, 200, "ok", "csi-hung"), at(step.KubeletWait, 199.9, 60, "ok", "unknown")},
			"VolumeSetup 200 ok csi-hung;KubeletWait 60 ok unknown;",
		},
	} {
		dir, got := t.TempDir(), ""
		write(t, dir, 1<<20, c.records...)
		for _, s := range read(t, dir, Query{}).Steps {
			got += fmt.Sprintf("%s %v %s %s;", s.Step, s.Seconds, s.Outcome, s.Cause.Code)
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAStepThatOutlastsItsStartStillShowsTheDeletion(t *testing.T) {
	dir, inStart, inTermination := t.TempDir(), record(0), record(0)
	inStart.Deleted, inTermination.Seconds = true, 50
	write(t, dir, 1<<20, inStart, inTermination)
	if steps := read(t, dir, Query{}).Steps; len(steps) != 1 || !steps[0].Deleted || steps[0].Seconds != 50 {
		t.Errorf("got %+v", steps)
	}
}

func TestAPodIsRecalledByItsLongestStep(t *testing.T) {
	dir, start, stop, probe := t.TempDir(), record(0), record(60), record(30)
	started := start
	started.Timeline = append(slices.Clone(start.Timeline), view.Step{Step: step.StartContainer, Start: start.End(), Seconds: 1})
	stop.Ref, stop.Step, stop.Seconds = start.Ref, step.StopContainer, 11
	probe.Ref, probe.Step, probe.Seconds, probe.Timeline = start.Ref, step.ExecSync, 100, nil
	write(t, dir, 1<<20, probe)
	if pods, _, err := Find(t.Context(), dir, "web-0"); err != nil || pods[0].Longest.Step != step.ExecSync {
		t.Errorf("with only a probe: %+v, %v", pods, err)
	}
	write(t, dir, 1<<20, started, start, stop) // start is from an observer that lags
	if pods, _, err := Find(t.Context(), dir, "web-0"); err != nil || !reflect.DeepEqual(pods[0].Longest, started) {
		t.Errorf("got %+v, %v", pods, err)
	}
}

func TestAQuerySelectsAndAddsUp(t *testing.T) {
	dir, beside, other, stuck := t.TempDir(), record(1), record(2), record(0)
	beside.Step, beside.Since = step.PullImage, beside.Since.Add(30*time.Second)
	other.Ref.Namespace, other.Cause.Code, other.Seconds = "mail", "pull-slow", 600
	stuck.ID, stuck.Outcome = "stuck", ""
	write(t, dir, 1<<20, other, record(1), beside, stuck)

	want := []view.Total{{Code: "pull-slow", Seconds: 600, Steps: 1, Pods: 1}, {Code: "cni-hung", Seconds: 110, Steps: 3, Pods: 2}}
	if h := read(t, dir, Query{}); !slices.Equal(h.Totals, want) || !slices.Equal(names(h), []string{"web-0", "web-1", "web-1", "web-2"}) {
		t.Errorf("got %v and %v", h.Totals, names(h))
	}
	if got := names(read(t, dir, Query{Namespace: "mail"})); !slices.Equal(got, []string{"web-2"}) {
		t.Errorf("in mail: %v", got)
	}
	q := Query{Since: night.Add(5 * time.Minute)}
	if got := names(read(t, dir, q)); !slices.Equal(got, []string{"web-2"}) {
		t.Errorf("since: %v", got)
	}
	q.Status = func() (view.Status, error) {
		return view.Status{Header: view.Header{Time: night.Add(time.Hour)}, Pods: []view.Pod{{Ref: stuck.Ref, StepID: stuck.ID}}}, nil
	}
	if s := read(t, dir, q).Steps[0]; !s.Ongoing || s.Seconds != 3600 {
		t.Errorf("the step that goes on is %+v", s)
	}
}

func TestATornWriteLosesOnlyItsRecord(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, currentFile)
	write(t, dir, 1<<20, record(1), record(2))
	whole, err := os.ReadFile(path)
	must(t, err)
	first := bytes.IndexByte(whole, '\n') + 1
	// After a power cut, a file may have its new length and zeros for the data.
	for _, torn := range [][]byte{whole[:first+1], whole[:first+200], whole[:len(whole)-1], slices.Concat(whole[:first+9], make([]byte, 50<<10))} {
		must(t, os.WriteFile(path, torn, 0o600))
		if h := read(t, dir, Query{}); !slices.Equal(names(h), []string{"web-1"}) || h.Notes != nil {
			t.Errorf("torn at %d: %v, %q", len(torn), names(h), h.Notes)
		}
		write(t, dir, 1<<20, record(3))
		if h := read(t, dir, Query{}); !slices.Equal(names(h), []string{"web-1", "web-3"}) || h.Notes != nil {
			t.Errorf("torn at %d and written to: %v, %q", len(torn), names(h), h.Notes)
		}
	}

	damage := "junk\n" + `{"version":1,"pod":7}` + "\n" + strings.Repeat("x", 3*maxRecord) + "\n"
	must(t, os.WriteFile(path, slices.Concat(whole[:first], []byte(damage), whole[first:]), 0o600))
	if h := read(t, dir, Query{}); len(h.Steps) != 2 || !strings.Contains(fmt.Sprint(h.Notes), "damaged records (3)") {
		t.Errorf("damaged in the middle: %v, %q", names(h), h.Notes)
	}
}

func TestANewerFormatIsLeftAlone(t *testing.T) {
	dir, newer := t.TempDir(), []byte(`{"version":2,"what":"is not known yet"}`+"\n"+`{"version":2,"torn`)
	path := filepath.Join(dir, currentFile)
	must(t, os.WriteFile(path, newer, 0o600))
	w := quietWriter(dir, 1<<20)
	w.Add(record(1))
	w.Close(time.Hour)
	_, checked := Check(t.Context(), dir)
	if !errors.Is(w.Err(), ErrNewerFormat) || !errors.Is(checked, ErrNewerFormat) {
		t.Errorf("the writer says %v, and the check %v", w.Err(), checked)
	}
	if now, _ := os.ReadFile(path); !bytes.Equal(now, newer) {
		t.Errorf("the file has become %q", now)
	}
	if h := read(t, dir, Query{}); !strings.Contains(fmt.Sprint(h.Notes), "newer crilens") {
		t.Errorf("the notes are %q", h.Notes)
	}
}

func TestALoweredBoundHoldsAndALargeRecordIsShortened(t *testing.T) {
	dir, large := t.TempDir(), record(1000)
	var many []Record
	for n := range 1000 {
		many = append(many, record(n))
		large.Timeline = append(large.Timeline, view.Step{Step: step.RunPodSandbox, Seconds: float64(n), Error: strings.Repeat("e", 1000)})
	}
	write(t, dir, 1<<20, many...)
	write(t, dir, 256<<10, large)
	if size, err := Check(t.Context(), dir); err != nil || size > 256<<10 {
		t.Errorf("%d bytes, %v", size, err)
	}
	pods, _, err := Find(t.Context(), dir, "web-1000")
	must(t, err)
	if steps := pods[0].Last.Timeline; steps[0].Step != step.KubeletWait || steps[len(steps)-1].Seconds != 999 {
		t.Errorf("the timeline has lost an end: %v", steps)
	}
}

func TestRemoveLeavesOtherFiles(t *testing.T) {
	dir := t.TempDir()
	other := filepath.Join(dir, "notes.txt")
	must(t, os.WriteFile(other, nil, 0o600))
	write(t, dir, 8<<10, record(1), record(2), record(3))
	must(t, Remove(t.Context(), dir))
	must(t, os.Remove(other))
	must(t, Remove(t.Context(), dir))
	if _, err := os.Stat(dir); err == nil {
		t.Error("the folder is still there")
	}
	must(t, Remove(t.Context(), dir))
}

func TestRotatedNamesSortAfterThoseOfEarlierReleases(t *testing.T) {
	dir := t.TempDir()
	paths := []string{filepath.Join(dir, "history-2026-03-01T02-00-00.000-size.jsonl")}
	for range 2 {
		must(t, os.WriteFile(paths[len(paths)-1], nil, 0o600))
		paths = append(paths, rotatedPath(dir, night))
	}
	if paths = append(paths, filepath.Join(dir, currentFile)); !slices.IsSorted(paths) || len(slices.Compact(paths)) != 4 {
		t.Error(paths)
	}
}

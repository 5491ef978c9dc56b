package terminal

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

var update = flag.Bool("update", false, "rewrite the files in testdata")

var (
	now    = time.Date(2026, 1, 2, 3, 4, 5, 0, time.Local)
	header = view.Header{Node: "n1", Source: view.Proxy, Time: now}
	colour = regexp.MustCompile(`\x1b\[[0-9;]*m`)
)

func ago(s float64) time.Time { return now.Add(-seconds(s)) }

func golden(t *testing.T, name string, show func(Screen) error) {
	t.Helper()
	var piped, coloured strings.Builder
	if err := errors.Join(show(Screen{Out: &piped}), show(Screen{Out: &coloured, Colour: true})); err != nil {
		t.Fatal(err)
	}
	file := filepath.Join("testdata", name+".txt")
	if *update {
		if err := os.WriteFile(file, []byte(piped.String()), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(file); err != nil || piped.String() != string(want) {
		t.Errorf("%s: %v\ngot:\n%s\nwant:\n%s", name, err, &piped, want)
	}
	if got := colour.ReplaceAllString(coloured.String(), ""); got != piped.String() {
		t.Errorf("%s: colour changes the text:\n%s", name, got)
	}
}

func hungCNI(name string) view.Pod {
	return view.Pod{
		Ref: view.PodRef{Namespace: "shop", Name: name, UID: "uid-" + name}, State: evidence.PodStarting,
		Step: step.RunPodSandbox, Since: ago(41), Attempts: 1, BudgetSeconds: 30, OverBudget: true,
		Cause: &view.Cause{
			Code: "cni-hung", Summary: "CNI plugin portmap (ADD) is waiting for a file lock",
			Advice: "find out why process 977 is slow; the pod goes on once it lets go",
			Evidence: []view.Fact{
				{Text: "portmap (4121) > iptables (4130) waits for /run/xtables.lock"},
				{Text: "iptables-restore (977) holds that lock; 3 other pods wait for it"},
			},
		},
		Timeline: []view.Step{
			{Step: step.VolumeSetup, Start: ago(42.2), Seconds: 1.2, Outcome: step.OK},
			{Step: step.RunPodSandbox, Start: ago(41), Seconds: 41},
		},
	}
}

func slowPull(mebibytes int64) view.Pod {
	return view.Pod{
		Ref: view.PodRef{Namespace: "ml", Name: "train-1"}, State: evidence.PodStarting,
		Step: step.PullImage, Container: "app", Since: ago(12), Attempts: 2, BudgetSeconds: 120,
		Progress: &view.Progress{Phase: "downloading", Done: mebibytes << 20, Total: 25 << 20, Unit: "bytes", ETASeconds: 13.2},
		Timeline: []view.Step{
			{Step: step.RunPodSandbox, Start: ago(25), Seconds: 0.2, Outcome: step.OK},
			{Step: step.PullImage, Container: "app", Start: ago(24.8), Seconds: 2.8, Outcome: step.Error, Error: "unexpected EOF"},
			{Step: step.KubeletWait, Start: ago(22), Seconds: 10, Outcome: step.OK},
			{Step: step.PullImage, Container: "app", Start: ago(12), Seconds: 12},
		},
		TraceID: "0123456789abcdef0123456789abcdef",
	}
}

func orphan() view.Pod {
	return view.Pod{
		Ref: view.PodRef{Namespace: "shop", Name: "db-0"}, State: evidence.PodOrphaned,
		Step: step.PostStartHook, Container: "db", Since: ago(200), StartUnknown: true, BudgetSeconds: 60, OverBudget: true,
		Cause: &view.Cause{Code: "hook-hung",
			Summary: "the postStart hook of container db (migrate) has not returned, and holds up the deletion of the pod"},
		Timeline: []view.Step{{Step: step.PostStartHook, Container: "db", Start: ago(200), Seconds: 200, StartUnknown: true}},
	}
}

func heldByFinalizer() view.Pod {
	return view.Pod{
		Ref: view.PodRef{Namespace: "shop", Name: "db-0"}, State: evidence.PodStopping, Step: step.KubeletWait, Since: ago(20),
		Cause: &view.Cause{
			Code: "finalizer", Summary: "it is held by finalizer example.com/backup", WaitsFor: "a finalizer",
			Advice:  "check its controller; to see it: kubectl get pod -n shop db-0 -o jsonpath='{.metadata.finalizers}'",
			Command: "kubectl get pod -n shop db-0 -o jsonpath='{.metadata.finalizers}'",
		},
		Timeline: []view.Step{{Step: step.KubeletWait, Start: ago(20), Seconds: 20}},
	}
}

func leftover() view.Pod {
	id := strings.Repeat("0123456789abcdef", 4)
	return view.Pod{
		Ref: view.PodRef{Namespace: "shop", Name: "db-0"}, State: evidence.PodStopping, Step: step.StopContainer, Container: id, Since: ago(20),
		Cause: &view.Cause{
			Code: "cgroup-frozen", Summary: "container " + id + " is frozen", Advice: "write 0 to /sys/fs/cgroup/kubepods/" + id + "/cgroup.freeze",
			Evidence: []view.Fact{{Text: `task "` + id + `": its image is sha256:` + id[:63] + "0"}},
		},
		Timeline: []view.Step{{Step: step.StopContainer, Container: id, Start: ago(20), Seconds: 20}},
	}
}

func troubled() view.Status {
	a, b := hungCNI("web-0"), hungCNI("web-1")
	return view.Status{
		Header:     header,
		NodeCauses: []view.NodeCause{{Cause: *a.Cause, Step: a.Step, Since: a.Since, Pods: []view.PodRef{a.Ref, b.Ref}}},
		Pods:       []view.Pod{a, b, slowPull(12)},
	}
}

func TestStatus(t *testing.T) {
	snapshot := view.Header{Node: "n1", Source: view.Snapshot, Time: now, Notes: []string{"the API server does not answer"}}
	for name, st := range map[string]view.Status{
		"status-quiet":    {Header: header},
		"status-troubled": troubled(),
		"status-snapshot": {Header: snapshot, Pods: []view.Pod{
			orphan(),
			{Ref: view.PodRef{Namespace: "shop", Name: "cache"}, State: evidence.PodRunning},
			{Ref: view.PodRef{Namespace: "ci", Name: "job"}, State: evidence.PodGone, Finished: true},
		}},
	} {
		golden(t, name, func(s Screen) error { return s.Status(st) })
	}
}

func TestExplain(t *testing.T) {
	for name, pod := range map[string]view.Pod{
		"explain-cni": hungCNI("web-0"), "explain-pull": slowPull(12), "explain-orphan": orphan(),
		"explain-finalizer": heldByFinalizer(), "explain-leftover": leftover(),
		"explain-healthy": {Ref: view.PodRef{Namespace: "shop", Name: "cache"}, State: evidence.PodRunning},
	} {
		golden(t, name, func(s Screen) error { return s.Explain(view.Explanation{Header: header, Pod: pod}, false) })
	}
}

func TestPathsAndCommandsStayOnOneLine(t *testing.T) {
	const spaced = "/mnt/team share/old builds"
	long := "any-program --name 'two  spaces' " + strings.Repeat("web-", 20) + " " + strings.Repeat("0f", 32)
	cause := &view.Cause{Code: "cni-hung", Advice: "look: " + long, Command: long}
	for _, whole := range []string{strings.Repeat("/kubepods-burstable.slice", 8), spaced, `"crilens explain --verbose"`} {
		for lead := range 40 {
			var out strings.Builder
			fact := view.Fact{Text: strings.Repeat("a ", lead) + whole + "; then wait", Path: spaced}
			for _, size := range []func() (int, int){nil, func() (int, int) { return minWidth, 24 }} {
				if err := (Screen{Out: &out, Size: size}).Explain(view.Explanation{Pod: view.Pod{Cause: cause, Seen: []view.Fact{fact}}}, true); err != nil {
					t.Fatal(err)
				}
			}
			if strings.Count(out.String(), whole) != 2 || strings.Count(out.String(), long+"\n") != 2 {
				t.Fatalf("%s or the command is broken:\n%s", whole, &out)
			}
		}
	}
}

func TestLongWaterfallIsShortenedUnlessVerbose(t *testing.T) {
	e := view.Explanation{Header: header}
	for i := range 100 {
		e.Timeline = append(e.Timeline, view.Step{
			Step: step.CreateContainer, Start: ago(float64(100 - i)), Seconds: 1, Outcome: step.Error, Error: "name is reserved",
		})
	}
	for verbose, want := range map[bool]int{false: firstRows + lastRows, true: 100} {
		var out strings.Builder
		if err := (Screen{Out: &out}).Explain(e, verbose); err != nil {
			t.Fatal(err)
		}
		text := out.String()
		if strings.Count(text, "CreateContainer") != want || strings.Count(text, "name is reserved") != 1 ||
			strings.Contains(text, "76 steps more") == verbose {
			t.Errorf("verbose %t:\n%s", verbose, text)
		}
	}
}

func TestWatchInAPipeTellsOnlyChanges(t *testing.T) {
	golden(t, "watch-pipe", func(s Screen) error {
		w, moved := s.Watch("crilens"), troubled()
		moved.Time = now.Add(time.Second)
		away := errors.New("crilens does not answer")
		return errors.Join(w.Show(troubled()), w.Show(moved), w.Fail(now, away), w.Fail(now, away),
			w.Show(view.Status{Header: header, Pods: []view.Pod{slowPull(20)}}), w.Show(view.Status{Header: header}))
	})
}

func TestWatchOnATerminalRedrawsInPlace(t *testing.T) {
	var out strings.Builder
	width, height := 70, 20
	w := Screen{Out: &out, Size: func() (int, int) { return width, height }}.Watch("crilens")
	frame := func(st view.Status) string {
		out.Reset()
		if err := w.Show(st); err != nil {
			t.Fatal(err)
		}
		return out.String()
	}
	crowded := view.Status{Header: header}
	for i := range 110 {
		crowded.Pods = append(crowded.Pods, hungCNI(fmt.Sprint(strings.Repeat("long-", 12), i)))
	}
	first := frame(crowded)
	if strings.Count(first, "\n") != height-1 || !strings.Contains(first, "lines more") || !strings.Contains(first, "-0  starting") ||
		!strings.Contains(first, "cni-hung") {
		t.Errorf("110 pods on 20 rows:\n%s", first)
	}
	for l := range strings.Lines(strings.ReplaceAll(first, "\x1b[2K", "")) {
		if columns(l) > width+1 {
			t.Errorf("line would wrap: %q", l)
		}
	}
	if next := frame(troubled()); !strings.HasPrefix(next, "\r\x1b[19A") || !strings.Contains(next, "█░░░ 48%") || colour.MatchString(next) {
		t.Errorf("second frame: %q", next)
	}
	width = 50
	if next := frame(troubled()); !strings.HasPrefix(next, "\x1b[H\x1b[2J") {
		t.Errorf("frame after a resize: %q", next)
	}
}

func TestAnyAnswerIsHarmlessAndExplainFits(t *testing.T) {
	text := rapid.OneOf(rapid.String(), rapid.SampledFrom([]string{"\x1b]0;x\a\r\n\xff\u202e", strings.Repeat("漢x", 5000), "a b"}))
	span := rapid.Float64Range(-10, 1e7)
	rapid.Check(t, func(t *rapid.T) {
		s := func() string { return text.Draw(t, "text") }
		pod := view.Pod{
			Ref: view.PodRef{Namespace: s(), Name: s(), UID: s()}, State: evidence.PodState(s()), Step: step.Name(s()), Container: s(),
			Since: ago(span.Draw(t, "age")), TraceID: s(), Seen: []view.Fact{{Text: s()}},
			Cause: &view.Cause{Code: view.Code(s()), Summary: s(), Advice: s(), Evidence: []view.Fact{{Text: s()}}},
			Progress: &view.Progress{
				Phase: s(), Done: rapid.Int64().Draw(t, "done"), Total: rapid.Int64().Draw(t, "total"),
				Unit: rapid.OneOf(text, rapid.Just("bytes")).Draw(t, "unit"),
			},
		}
		for range rapid.IntRange(0, 4).Draw(t, "steps") {
			pod.Timeline = append(pod.Timeline, view.Step{
				Step: step.Name(s()), Container: s(), Start: ago(span.Draw(t, "start")), Seconds: span.Draw(t, "seconds"),
				StartUnknown: true, Outcome: step.Outcome(s()), Error: s(),
			})
		}
		h := view.Header{Node: s(), Time: now, Notes: []string{s()}}
		st := view.Status{Header: h, Pods: []view.Pod{pod}, NodeCauses: []view.NodeCause{{Cause: *pod.Cause}}}

		var out strings.Builder
		screen := Screen{Out: &out}
		err := screen.Explain(view.Explanation{Header: h, Pod: pod}, true)
		for l := range strings.SplitSeq(out.String(), "\n") {
			if columns(l) > 80 && !strings.Contains(l, "/") {
				t.Fatalf("%d columns: %s", columns(l), l)
			}
		}
		if err := errors.Join(err, screen.Status(st), screen.Watch("crilens").Show(st)); err != nil {
			t.Fatal(err)
		}
		if !utf8.ValidString(out.String()) || strings.ContainsFunc(out.String(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Fatalf("unsafe output: %q", &out)
		}
	})
}

func TestKubeletsShortPausesShowOnlyWhenVerbose(t *testing.T) {
	e := view.Explanation{Pod: view.Pod{State: evidence.PodRunning, Timeline: []view.Step{
		{Step: step.KubeletWait, Seconds: 0.007, Outcome: step.OK},
		{Step: step.CreateContainer, Seconds: 0.008, Outcome: step.OK},
		{Step: step.KubeletWait, Seconds: 0.9, Outcome: step.OK},
	}}}
	for verbose, want := range map[bool]int{false: 1, true: 2} {
		var out strings.Builder
		if err := (Screen{Out: &out}).Explain(e, verbose); err != nil {
			t.Fatal(err)
		}
		if strings.Count(out.String(), "KubeletWait") != want || !strings.Contains(out.String(), "CreateContainer") {
			t.Errorf("verbose=%t:\n%s", verbose, &out)
		}
	}
}

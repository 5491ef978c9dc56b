package recording

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/output/terminal"
)

var update = flag.Bool("update", false, "write the answers of the recordings in testdata anew")

// TestRecordedIncidents replays what real nodes recorded. A file's name is the cause that its test on the node required,
// and the source: CAUSE.SOURCE.json, or from CRI-O CAUSE.SOURCE.crio.json. The .txt file beside it has the whole answer.
func TestRecordedIncidents(t *testing.T) {
	files, _ := filepath.Glob("testdata/*.json") // the pattern is valid
	for _, file := range files {
		name := strings.TrimSuffix(filepath.Base(file), ".json")
		t.Run(name, func(t *testing.T) {
			r, err := Load(file)
			if err != nil {
				t.Fatal(err)
			}
			answer := r.Replay(false)
			if !r.Diagnosed || answer.Cause == nil || string(answer.Cause.Code)+"."+string(answer.Source) != strings.TrimSuffix(name, ".crio") {
				t.Fatalf("the evidence gives the cause %+v", answer.Cause)
			}
			var got strings.Builder
			if err := (terminal.Screen{Out: &got}).Explain(answer, false); err != nil {
				t.Fatal(err)
			}
			golden := filepath.Join("testdata", name+".txt")
			if *update {
				if err := os.WriteFile(golden, []byte(got.String()), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			if want, err := os.ReadFile(golden); err != nil || got.String() != string(want) {
				t.Errorf("the answer is\n%s\nand %s has\n%s\n%v\nIf that is meant, run this test with -update.", &got, golden, want, err)
			}
		})
	}
}

// TestEveryCauseIsRecordedInEachMode takes the causes from the manual, which has a section for each.
func TestEveryCauseIsRecordedInEachMode(t *testing.T) {
	page, err := os.ReadFile("../../../docs/causes.md")
	sections := strings.Split(string(page), "\n## ")[1:]
	if len(sections) == 0 {
		t.Fatal("the manual has no causes", err)
	}
	for _, section := range sections {
		code, text, _ := strings.Cut(section, "\n")
		if code == "unknown" {
			continue
		}
		sources := []string{"proxy", "observer"}
		if strings.Contains(text, "Only the proxy names this cause.") {
			sources = sources[:1]
		}
		for _, source := range sources {
			// Only the guest has the systemd cgroup driver, and "make recordings" does not boot it.
			if _, err := os.Stat("testdata/" + code + "." + source + ".json"); err != nil && code != "systemd-unresponsive" {
				t.Error(err)
			}
		}
	}
}

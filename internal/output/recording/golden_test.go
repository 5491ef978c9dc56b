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
// and the source: CAUSE.SOURCE.json. CAUSE.SOURCE.txt has the whole answer.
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
			if !r.Diagnosed || answer.Cause == nil || string(answer.Cause.Code)+"."+string(answer.Source) != name {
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

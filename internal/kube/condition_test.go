package kube

import (
	"os"
	"regexp"
	"testing"
)

func TestReasonsAreThoseOfKubernetes(t *testing.T) {
	for code, want := range map[string]string{"cni-hung": "CNIHung", "unknown": "Unknown", "csi-driver-missing": "CSIDriverMissing"} {
		if got := ConditionReason(code); got != want {
			t.Errorf("%s has the reason %s, want %s", code, got, want)
		}
	}
}

// The manual has a heading for each code, which a test of the causes checks.
func TestEachCodeComesBackFromItsReason(t *testing.T) {
	manual, err := os.ReadFile("../../docs/causes.md")
	headings := regexp.MustCompile("(?m)^#+ `?([a-z-]+)`?$").FindAllSubmatch(manual, -1)
	if len(headings) == 0 {
		t.Fatalf("found no code: %v", err)
	}
	for _, heading := range headings {
		if code := string(heading[1]); CauseCode(ConditionReason(code)) != code {
			t.Errorf("%s comes back from %s as %s", code, ConditionReason(code), CauseCode(ConditionReason(code)))
		}
	}
}

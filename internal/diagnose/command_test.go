package diagnose

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestCommandSaysWhereToRunItAndSparesThePodsUsers(t *testing.T) {
	for _, c := range []struct {
		given              Cause
		forUsers, forAdmin string
	}{
		{Cause{Advice: "look", Command: "kubectl get pods"}, "look (from anywhere): kubectl get pods", "look (from anywhere): kubectl get pods"},
		{Cause{Advice: "look", Command: "ps -p 7"}, "look", "look (on the node): ps -p 7"},
		{Cause{Advice: "ask", OperatorAdvice: "look", Command: "kubectl -n other logs x"}, "ask", "look (from anywhere): kubectl -n other logs x"},
		{Cause{Advice: "look", Command: "cat '/a\x1b[2J'"}, "look", "look"},
	} {
		if got := c.given.sanitize(); got.Advice != c.forUsers || got.AdviceForOperator() != c.forAdmin {
			t.Errorf("%+v gave %q and %q", c.given, got.Advice, got.AdviceForOperator())
		}
	}
}

func TestNamesStayTextInACommand(t *testing.T) {
	const name = `-x'; echo $(echo run) "`
	s := evidence.Snapshot{Node: &evidence.Node{}}
	// The functions stand in for the programs, and print the argument that has the name.
	script := `journalctl() { :; }; grep() { printf '%s\n' "$3"; }; ` + kubeletLog(s, name)
	if out, err := exec.CommandContext(t.Context(), "sh", "-c", script).Output(); err != nil || strings.TrimSuffix(string(out), "\n") != name {
		t.Errorf("%s gave %q, %v", script, out, err)
	}
}

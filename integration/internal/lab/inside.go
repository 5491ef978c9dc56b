package lab

import (
	"context"
	"flag"
	"os"
	"regexp"
	"strings"
)

const insideVariable = "CRILENS_LAB_INSIDE"

// Inside moves a top-level test onto a bare machine that has only CrilensProgram, where it may use any path or port.
// It runs the test there in a process of its own, in which it returns true; in the caller's it returns false once that
// has ended.
func Inside(t T) bool {
	t.Helper()
	if os.Getenv(insideVariable) == t.Name() {
		return true
	}
	requireRoot(t)
	takeSeat(t)
	n := &Node{t: t, node: &node{Machine: StartMachine(t)}}
	n.CopyProgram(build(t, ".", "crilens"), CrilensProgram)
	n.Run(Tool(t, "busybox")+"/busybox", "ip", "link", "set", "lo", "up")
	self, err := os.Executable()
	n.check(err, "finding the test's program")

	cmd := n.Machine.Command(context.Background(), self, "-test.v", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$",
		"-test.timeout="+flag.Lookup("test.timeout").Value.String())
	cmd.Env = append(cmd.Env, insideVariable+"="+t.Name())
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "CRILENS_LAB_") {
			cmd.Env = append(cmd.Env, variable)
		}
	}
	out, err := cmd.CombinedOutput()
	seats.charge(t.Name(), n.Machine.ProcessorTime())
	if text := testChatter.ReplaceAllString(string(out), ""); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
		t.Errorf("inside the machine: %v\n%s", err, text)
	} else if text != "" {
		t.Logf("inside the machine:\n%s", text)
	}
	return false
}

var testChatter = regexp.MustCompile(`(?m)^(=== .*|--- PASS.*|PASS)\n`)

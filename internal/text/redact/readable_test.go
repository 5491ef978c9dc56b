package redact

import (
	"os"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestRealErrorsStayReadable(t *testing.T) {
	corpus, err := os.ReadFile("testdata/errors.txt")
	if err != nil {
		t.Fatal(err)
	}
	cases := regexp.MustCompile(`(?m)^([^#\t\n].*)\n\t(.*)$`).FindAllStringSubmatch(string(corpus), -1)
	if len(cases) != strings.Count(string(corpus), "\n\t") || len(cases) == 0 {
		t.Fatalf("only %d errors were read", len(cases))
	}
	for _, c := range cases {
		text, want := c[1], c[2]
		if whole := Error(text); whole != text {
			t.Errorf("%s\nhas no secret, and became %s", text, whole)
		}
		if got := ForPod(Reported(text)); got != want {
			t.Errorf("%s\n got: %s\nwant: %s", text, got, want)
		}
		if outline := Outline(text); strings.Count(outline, hidden) > 1 || strings.Contains(want, hidden) {
			t.Errorf("%s\nis outlined as %s", text, outline)
		}
	}
}

func TestEveryErrorOfTheKernelSurvives(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("Go has Linux's words only on Linux")
	}
	for errno := syscall.Errno(1); errno <= 132; errno++ {
		reason := errno.Error()
		if got := ForPod("open /run/x: " + reason); got != "open <path>: "+reason {
			t.Errorf("%q is %q for the pod", reason, got)
		}
		if got := Outline(`exec: "T": ` + reason); got != "exec: ***: "+reason && !strings.HasPrefix(reason, "errno") {
			t.Errorf("%q is outlined as %q", reason, got)
		}
	}
}

func TestEveryStatusCodeOfGRPCSurvives(t *testing.T) {
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		if text := status.Error(code, "failed to create the sandbox").Error(); ForPod(text) != text {
			t.Errorf("%q is %q for the pod", text, ForPod(text))
		}
	}
}

func TestWhereLittleIsLeftItSaysWhereTheErrorIs(t *testing.T) {
	check(t, ForPod, map[string]string{
		"Zeitüberschreitung beim Zuweisen":                          withheld,
		"vpp of tap7 in ring9: ovs for br7 to ofport: broken pipe":  "broken pipe; " + withheld,
		`plugin type="acme" failed (add): Zuweisung fehlgeschlagen`: `plugin type="acme" failed (add); ` + withheld,
		"***":    withheld,
		withheld: "",
	})
	check(t, func(s string) string { return Error(s, "first1", "second2") }, map[string]string{
		`bad ["first1", "second2", "first1"]: EOF`: `bad ["***"]: EOF`,
		"first1: second2":                          withheld,
	})
}

func TestStandInsShowNoValue(t *testing.T) {
	check(t, ForPod, map[string]string{
		"mount failed with user=root and errno=EIO": "mount failed with user=… and errno=EIO",
		"mount failed with flags=MS_BIND|T1":        "mount failed with flags=…",
		`cannot use "root" or 4711 as key="open"`:   "cannot use <name> or <number> as key=<name>",
		"held by process 977 too long":              "held by process <number> too long",
	})
}

func TestTheSchedulersReasonsSurvive(t *testing.T) {
	const text = "0/4 nodes are available: 1 Too many pods, 1 node(s) didn't match pod anti-affinity rules, " +
		"1 node(s) didn't match pod topology spread constraints, 1 node(s) didn't have free ports for the requested pod ports. " +
		"no new claims to deallocate, preemption: 0/4 nodes are available: 4 Preemption is not helpful for scheduling."
	if got := ForPod(Reported(text)); got != text {
		t.Errorf("it became %q", got)
	}
}

package diagnose

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// The exit codes of a process that a signal has ended.
const exitKilled, exitTerminated = 137, 143

// execWithoutContainer matches the errors of an exec whose container has ended, or whose runtime has.
var execWithoutContainer = regexp.MustCompile(`(?i)stopped|exited state|no running task|not running|setns|ttrpc: closed|EOF|connection (refused|reset)`)

// proveHookFailed explains a back-off after the kubelet has stopped a container because its postStart hook failed.
func proveHookFailed(s evidence.Snapshot) (Cause, bool) {
	f := s.Failure
	if f.Step != step.PostStartHook || f.Outcome != step.Error || !afterFailure(s, longestBackOff) || failedWithItsContainer(s) {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("the postStart hook of container %s failed, so the kubelet stopped the container and is backing off", s.Container),
		Advice:   "make the hook succeed; the events show each failure",
		Command:  podEvents(s),
		Evidence: kubeletSays(s, "PostStartHookError"),
	}
	if f.Error == "" {
		return cause, true
	}
	cause.Evidence = []Fact{failureFact(s)}
	if f.ExitCode != 0 {
		cause.Summary += fmt.Sprintf(": it exited with %d", f.ExitCode)
		return cause, true
	}
	cause = withError(s, cause, f.Error)
	if known, _ := errtable.Match(f.Error); known.Field == "command" {
		cause.Command = showSpec(s, s.Container, "lifecycle.postStart")
	}
	return cause, true
}

// failedWithItsContainer reports whether the hook may have failed only because the container had crashed under it.
func failedWithItsContainer(s evidence.Snapshot) bool {
	if f := s.Failure; f.Error != "" {
		return f.ExitCode == exitKilled || f.ExitCode == 0 && execWithoutContainer.MatchString(f.Error)
	}
	return !slices.Contains([]int32{0, exitKilled, exitTerminated}, lastExit(s).ExitCode)
}

package diagnose

import (
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func unknown(s evidence.Snapshot) Cause {
	cause := Cause{
		Code: Unknown, Traits: Symptom,
		Summary:  "the runtime has not answered, and nothing that crilens can see shows why",
		Advice:   "ask the node's operator to run crilens explain --verbose for this pod",
		Evidence: slices.Concat(attempts(s), disagreements(s), asFacts(s.Node.Host.Blind), asFacts(s.Node.Logs.Unread...), workFacts(s), podHostFacts(s.Host)),
	}
	log := evidence.RuntimeLog
	if s.Call.IsZero() {
		log = evidence.KubeletLog
	}
	cause.adviseOperator(s, "if the pod stays like this, report it as a bug", log)
	thread, asleep := find(s.Host.Blocked, func(b evidence.BlockedThread) bool {
		_, inTheWay := blockedStep(s, b)
		return inTheWay && b.Asleep >= hangsAfter
	})
	switch {
	case asleep:
		cause.Summary = fmt.Sprintf("the %s is asleep in the kernel on one of the pod's files, for a reason that crilens does not recognise", thread.Role)
		cause.OperatorAdvice = "look in the kernel stack for the filesystem, driver or scanner that holds the file"
		cause.Command = fmt.Sprintf("cat /proc/%d/task/%d/stack", thread.Of.PID, thread.TID)
		if path := threadPath(s, thread.Thread); len(path) > 1 {
			cause.Summary += itsCondition(s, path)
			cause = cause.along(s, path)
		}
	case s.Pull.Contested:
		cause.Summary = "the pod may be pulling an image, or queued behind another pod's pull; nothing shows whose the pull under way is"
		cause.Evidence = slices.Insert(cause.Evidence, 0, Fact{Text: describePull(s.Pull, s.Node)})
		cause.OperatorAdvice, cause.Command = "the runtime's log names the image of each pull that it has begun", runtimeLog(s, "PullImage")
	case !s.Call.IsZero():
	case s.Step.Is(step.Hook):
		cause.Summary = hookTitle(s) + " may be running; nothing that crilens can see shows whether it has returned"
		if s.Step == step.PreStopHook && s.MayHide(step.StopContainer) {
			cause.Traits |= Guess // the container may only be using its grace period
		}
	case s.Failure.Outcome.Abandoned() && s.Step != step.KubeletWait:
		cause.Summary = "the last attempt got no answer, and the kubelet is yet to try again: " + quoteForPod(s.Failure.Error)
	case s.NoCall():
		cause.Summary = "the kubelet is making no call for this pod, and nothing that crilens can see shows why"
	default:
		cause.Summary = "nothing that can be seen without the proxy shows what the pod waits for"
	}
	return cause
}

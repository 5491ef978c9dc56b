package diagnose

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// proveStepFailed explains the time from a failed call until the kubelet's next try shows something.
func proveStepFailed(s evidence.Snapshot) (Cause, bool) {
	f, pod := s.Failure, s.InRuntime()
	// Where the call was not seen, the pod's status tells of this one failure.
	if reason, ok := waitingFor(s, "CreateContainerError"); ok && f.Step == "" && s.Step == step.KubeletWait && s.MayHide(step.CreateContainer) {
		if _, understood := errorInStatus(s); understood {
			return withError(s, Cause{Summary: "CreateContainer failed, and the kubelet will try again", Evidence: kubeletSays(s, reason)}, ""), true
		}
	}
	if f.Outcome != step.Error || !f.Step.Is(step.Retried) || !afterFailure(s, evidence.RetryWindow) && !justRetried(s) {
		return Cause{}, false
	}
	// Under restartPolicy Never the kubelet makes no new sandbox once a container exists.
	if f.Step.Is(step.Starts) && s.API != nil && s.API.Spec.RestartPolicy == corev1.RestartPolicyNever && len(pod.Containers) > 0 && !pod.Alive() {
		return Cause{}, false
	}
	next := cmp.Or(when(justRetried(s), "is trying"), "will try")
	return withError(s, Cause{
		Summary:  fmt.Sprintf("%s failed, and the kubelet %s again", f.Step, next),
		Advice:   "wait for the next attempt; if the error comes back, act on it",
		Command:  podEvents(s),
		Evidence: []Fact{failureFact(s)},
	}, f.Error), true
}

// afterFailure reports whether the pod has done nothing since its failure, which was at most that long ago. A failure to
// start no longer matters to a pod that is deleted.
func afterFailure(s evidence.Snapshot, within time.Duration) bool {
	f := s.Failure
	return s.Call.IsZero() && (s.Step == f.Step || s.Step == step.KubeletWait) && s.Node.Now.Sub(f.At) < within &&
		(!s.Deleting || !f.Step.Is(step.Starts))
}

// justRetried reports whether the call that failed is being made again, and is too young to show that it fares better.
func justRetried(s evidence.Snapshot) bool {
	return s.Step == s.Failure.Step && !s.Call.IsZero() && s.Node.Now.Sub(s.Call) < ProvenWithin
}

// keepsFailing reports whether the step's attempts fail alike, and any that is in flight may yet do the same.
func keepsFailing(s evidence.Snapshot) bool {
	return s.Repeats >= evidence.LoopsAfter && !outlivesFailure(s)
}

// outlivesFailure reports whether the attempt in flight has run for well longer than the last took to fail.
func outlivesFailure(s evidence.Snapshot) bool {
	return !s.Call.IsZero() && s.Node.Now.Sub(s.Call) > s.Failure.Took+ProvenWithin
}

func failureFact(s evidence.Snapshot) Fact {
	f := s.Failure
	return Fact{Text: fmt.Sprintf("%s failed %s ago: %s", f.Step, safetext.Duration(s.Node.Now.Sub(f.At)), f.Error)}
}

// maxQuoted leaves room in an event for the rest of its message.
const maxQuoted = 240

// proveRetryLoop explains a step whose attempts all fail alike. It comes last, as the error is often a mere symptom.
func proveRetryLoop(s evidence.Snapshot) (Cause, bool) {
	if !keepsFailing(s) || s.LastError == "" {
		return Cause{}, false
	}
	failure := safetext.Message(s.LastError)
	cause := Cause{
		Summary:  fmt.Sprintf("the call has failed %d times in a row", s.Repeats),
		Advice:   "act on the error; the kubelet keeps trying, and the pod goes on once the call succeeds",
		Command:  podEvents(s),
		Evidence: []Fact{{Text: fmt.Sprintf("the last %d attempts failed with: %s", s.Repeats, failure)}},
	}
	if s.ErrorClass == step.NameReserved {
		return refusedRetries(s, cause), true
	}
	return withError(s, cause, failure), true
}

// quoteForPod makes a runtime's error fit for a summary, which the pod's users read: it keeps only recognised words, so
// the error itself belongs in the evidence. A long one loses its outer clauses: each layer of the runtime
// wraps the error of the one below, so the reason comes last.
func quoteForPod(failure string) string {
	text := redact.ForPod(failure)
	for len(text) > maxQuoted {
		_, inner, wrapped := strings.Cut(strings.TrimPrefix(text, "…: "), ": ")
		if !wrapped {
			break
		}
		text = "…: " + inner
	}
	return safetext.Line(text, maxQuoted)
}

// proveCutByDeadline explains a back-off that crilens itself brought about.
func proveCutByDeadline(s evidence.Snapshot) (Cause, bool) {
	f := s.Failure
	if f.Outcome != step.Cut || !afterFailure(s, longestBackOff) || awaitsPull(s) {
		return Cause{}, false
	}
	cause := Cause{
		// The error is crilens's own, and written for the pod's users.
		Summary:        "the kubelet is backing off, because " + f.Error,
		Advice:         "mend what made the step slow; if it needs that long, ask the node's operator for a longer deadline",
		OperatorAdvice: "mend what made the step slow, or give it longer under enforce in the configuration",
		Command:        "crilens config",
		Evidence:       []Fact{failureFact(s)},
	}
	// Any other step is tried again within seconds, and is no less stuck meanwhile.
	if s.Step == step.KubeletWait || s.Step == step.PullImage {
		cause.Traits = Silent
	}
	return cause, true
}

// withError ends the summary of a cause in what an error means, and gives it the advice for that error. One that is not
// in the table is quoted, and the cause keeps its own advice. If text is empty, the pod's status or the kubelet's log may
// still tell. A file that the error misses is followed to the pod that should make it.
func withError(s evidence.Snapshot, cause Cause, text string) Cause {
	known, ok := errtable.Match(text)
	quoted := quoteForPod(text)
	if text == "" {
		q, _ := loggedFailure(s)
		if known, ok = errorInStatus(s); !ok {
			known, ok = errtable.Named(q.Row)
		}
		text, quoted = q.Whole, q.Text
	}
	if ok {
		cause = withAdvice(s, cause, known)
		cause.Summary += ": " + known.Means
	}
	if quoted != "" && (!ok || known.Vague) {
		cause.Summary += ": " + quoted
	}
	if m := absentFile().FindStringSubmatch(text); m != nil && (!ok || known.OnNode) {
		cause = cause.lacking(s, waitfor.Node{Name: m[1], State: waitfor.Absent})
	}
	if known.Agent {
		cause = cause.lacking(s, networkConfig(s, ""))
	}
	return cause
}

// errorInStatus reads the name of a row, which is all that is kept of the kubelet's message.
func errorInStatus(s evidence.Snapshot) (errtable.Error, bool) {
	if waiting := evidence.StatusOf(s.API, s.Container).State.Waiting; waiting != nil && waiting.Message != "" {
		return errtable.Named(waiting.Message)
	}
	if s.WaitingReason() == "" || s.WaitingReason() == "CrashLoopBackOff" {
		message := lastExit(s).Message
		return errtable.Named(message[strings.LastIndexByte(message, '\n')+1:])
	}
	return errtable.Error{}, false
}

func withAdvice(s evidence.Snapshot, cause Cause, known errtable.Error) Cause {
	cause.Advice, cause.Command = known.Advice, cmp.Or(commandFor(s, known), podEvents(s))
	if known.OnNode {
		cause.Advice, cause.OperatorAdvice = "ask the node's operator to "+known.Advice, known.Advice
	} else if !known.Passes {
		cause.Traits |= Lasting
	}
	return cause
}

// commandFor is empty if a name that the row's command needs is not known.
func commandFor(s evidence.Snapshot, known errtable.Error) string {
	if known.Field != "" && s.Container != "" {
		return showSpec(s, s.Container, known.Field)
	}
	host, node := cmp.Or(known.Host, evidence.RegistryOf(cmp.Or(s.Failure.Image, s.Image))), ""
	hostname := (&url.URL{Host: host}).Hostname()
	if s.API != nil {
		node = s.API.Spec.NodeName
	}
	var pairs []string
	for mark, value := range map[string]string{
		"{namespace}": s.Pod.Namespace, "{pod}": s.Pod.Name, "{node}": node, "{host}": host, "{hostname}": hostname,
	} {
		if value == "" && strings.Contains(known.Command, mark) {
			return ""
		}
		pairs = append(pairs, mark, shellescape.Quote(value))
	}
	return strings.NewReplacer(pairs...).Replace(known.Command)
}

// The causes that the kubelet reports by itself repeat its reason. Its message may quote a command or a variable, so
// they repeat only what redact.WaitingMessage recognises.

// waitingFor reports whether the API has the step's container waiting for one of the reasons, while no call is made.
func waitingFor(s evidence.Snapshot, reasons ...string) (string, bool) {
	if reason := s.WaitingReason(); s.Call.IsZero() && !s.Deleting && slices.Contains(reasons, reason) {
		return reason, true
	}
	return "", false
}

func kubeletSays(s evidence.Snapshot, reason string) []Fact {
	return []Fact{{Text: fmt.Sprintf("the kubelet has container %s as %s", s.Container, safetext.Name(reason))}}
}

// proveNetworkNotReady explains a pod that gets no sandbox because the runtime has no working network plugin.
func proveNetworkNotReady(s evidence.Snapshot) (Cause, bool) {
	why := s.Node.Runtime.NetworkNotReady
	if why == "" || !s.Call.IsZero() || s.Deleting || s.API == nil || s.API.Spec.HostNetwork || s.InRuntime().Alive() {
		return Cause{}, false
	}
	return Cause{
		Summary:  "the node's pod network is not ready",
		Advice:   "check that the network plugin's own pod runs on this node and has written its CNI configuration",
		Command:  podsOfNode(s.API),
		Evidence: []Fact{{Text: "the runtime reports: " + why}},
	}.lacking(s, networkConfig(s, waitfor.Absent)), true
}

// provePullFailed explains the kubelet's back-off after a pull that failed.
func provePullFailed(s evidence.Snapshot) (Cause, bool) {
	reason, waiting := waitingFor(s, "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName",
		"RegistryUnavailable", "ImageInspectError", "SignatureValidationFailed")
	// That reason stays in the status while a retry is queued or under way.
	waiting = waiting && !awaitsPull(s)
	f := s.Failure
	failed := f.Step == step.PullImage && f.Outcome == step.Error &&
		(afterFailure(s, longestBackOff) && !awaitsPull(s) || justRetried(s) && len(s.Pull.Layers) == 0)
	if !waiting && !failed {
		return Cause{}, false
	}
	cause := Cause{Advice: "check the image's name and its registry" + inEvents(s), Command: podEvents(s)}
	image, why := cmp.Or(s.Pull.Image, s.Image, "of container "+s.Container), ""
	if s.Pull.Image == "" && s.API != nil && slices.ContainsFunc(s.API.Spec.Volumes, func(v corev1.Volume) bool { return v.Image != nil }) {
		image = "of container " + s.Container + " or of one of its volumes"
	}
	if waiting {
		cause.Evidence = kubeletSays(s, reason)
	}
	if failed {
		image, why = cmp.Or(f.Image, image), f.Error
		cause.Evidence = append(cause.Evidence, failureFact(s))
	}
	cause.Summary = fmt.Sprintf("image %s could not be pulled (%s)", image, cmp.Or(reason, "ErrImagePull"))
	return withError(s, cause, why), true
}

// proveContainerConfigError explains a container for which the kubelet cannot put a configuration together.
func proveContainerConfigError(s evidence.Snapshot) (Cause, bool) {
	reason, ok := waitingFor(s, "CreateContainerConfigError")
	if !ok {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("the kubelet cannot configure container %s (%s)", s.Container, reason),
		Advice:   "correct the container's spec, or what it refers to" + inEvents(s),
		Command:  podEvents(s),
		Evidence: kubeletSays(s, reason),
	}
	message := redact.WaitingMessage(evidence.StatusOf(s.API, s.Container).State.Waiting)
	if message != "" {
		cause.Summary = fmt.Sprintf("the kubelet cannot configure container %s: %s", s.Container, message)
	}
	if known, ok := errtable.Match(message); ok {
		cause = withAdvice(s, cause, known)
	}
	return cause, true
}

// A holder is a sandbox or a container, which holds a name for as long as the runtime has it.
type holder struct {
	// container is empty for a sandbox.
	id, container string
	runs          bool
	created       time.Time
}

// proveNameReserved explains a pod that needs a name which something holds that nobody is working on. The runtime makes
// a name of the pod's name and UID, the container's name, and the number of the attempt.
func proveNameReserved(s evidence.Snapshot) (Cause, bool) {
	if s.Deleting || !s.Node.ListedAnew() || outlivesFailure(s) || earlierAttemptGoesOn(s) {
		return Cause{}, false
	}
	h, found := nameHolder(s)
	if !found {
		return Cause{}, false
	}
	what, inspect, remove := "sandbox", "inspectp", "rmp"
	if h.container != "" {
		what, inspect, remove = "container", "inspect", "rm"
	}
	cause := Cause{
		Summary:        fmt.Sprintf("a dead %s holds the name that the pod's next %[1]s needs, and nobody is working on it", what),
		Advice:         "ask the node's operator to remove the dead " + what + ", or make the pod anew, which gives it another name",
		OperatorAdvice: "remove the dead " + what + ", and the kubelet's next attempt succeeds; a restart of the runtime would keep it",
		Command:        command("crictl", remove, h.id),
	}
	if h.runs {
		cause.Summary = fmt.Sprintf("a running %s that the kubelet did not make holds the name that the pod's next %[1]s needs", what)
		cause.Advice = "ask the node's operator who made that " + what + ", or make the pod anew, which gives it another name"
		cause.OperatorAdvice = "find out who made that " + what + "; the pod goes on once it is stopped and removed. To see it"
		cause.Command = command("crictl", inspect, h.id)
	}
	text := fmt.Sprintf("the runtime has %s %.12s, made %s ago", what, h.id, safetext.Duration(s.Node.Now.Sub(h.created)))
	cause.Evidence = append([]Fact{{Text: text}}, attempts(s)...)
	return cause, true
}

// nameHolder looks up the ID that a refusal names. Where refusals are not seen, it looks for what has the very name that
// the kubelet will ask for. What the kubelet made itself it counts, and so gets past, unless that keeps failing.
func nameHolder(s evidence.Snapshot) (holder, bool) {
	pod := s.InRuntime()
	refused := func(id string, foreign, runs bool) bool {
		return s.ErrorClass == step.NameReserved && strings.Contains(s.LastError, id) && (foreign || !runs && keepsFailing(s) && s.Abandoned.IsZero())
	}
	var nextSandbox, nextContainer uint32
	ready := false
	for _, sandbox := range pod.Sandboxes {
		if !sandbox.Foreign {
			nextSandbox, ready = sandbox.Attempt+1, ready || sandbox.Ready
		}
	}
	for _, c := range pod.Containers {
		if !c.Foreign && c.Name == s.Container {
			nextContainer = c.Attempt + 1
		}
	}
	// A pod that is not in the API may be no kubelet's at all.
	waits := s.API != nil && s.Step.Is(step.Assumed)
	for _, sandbox := range pod.Sandboxes {
		if refused(sandbox.ID, sandbox.Foreign, sandbox.Ready) || waits && !ready && sandbox.Foreign && sandbox.Attempt == nextSandbox {
			return holder{id: sandbox.ID, runs: sandbox.Ready, created: sandbox.Created}, true
		}
	}
	for _, c := range pod.Containers {
		runs := c.State == evidence.Running
		if refused(c.ID, c.Foreign, runs) || waits && ready && c.Foreign && c.Name == s.Container && c.Attempt == nextContainer {
			return holder{c.ID, c.Name, runs, c.Created}, true
		}
	}
	return holder{}, false
}

// earlierAttemptGoesOn reports whether a goroutine of the runtime has long been making a sandbox or a container of the pod.
func earlierAttemptGoesOn(s evidence.Snapshot) bool {
	return slices.ContainsFunc(s.Work, func(g evidence.Goroutine) bool {
		call := handledBy(g)
		return g.Role == evidence.AsRuntime && !g.Holds && g.Still >= hangsAfter && (call == step.RunPodSandbox || call == step.CreateContainer)
	})
}

// refusedRetries words a loop of refusals whose name no sandbox or container was found to hold.
func refusedRetries(s evidence.Snapshot, loop Cause) Cause {
	loop.Evidence = append(loop.Evidence, workFacts(s)...)
	if earlierAttemptGoesOn(s) {
		loop.Summary = fmt.Sprintf("the runtime is still at work on an earlier %s, and has refused %d retries", s.Step, s.Repeats)
		loop.Advice = "wait for the first attempt to end, or ask the node's operator to restart the runtime"
		loop.OperatorAdvice = "see what the first attempt waits for, and restart the runtime if it never ends; print its stack"
		loop.Command = command("crilens", "explain", "--verbose", s.Pod.String())
		return loop
	}
	loop.Summary = fmt.Sprintf("the runtime has refused %d attempts, as the name is reserved; an earlier attempt may still hold it", s.Repeats)
	loop.Advice = "if the next attempts are refused too, ask the node's operator what holds the name"
	loop.adviseOperator(s, "see what became of the attempt that reserved the name", evidence.RuntimeLog)
	return loop
}

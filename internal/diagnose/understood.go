package diagnose

import (
	"cmp"
	"strings"

	"al.essio.dev/pkg/shellescape"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/waitfor"
)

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
	if m := absentFile.FindStringSubmatch(text); m != nil && (!ok || known.OnNode) {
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
	}
	return cause
}

// commandFor is empty if a name that the row's command needs is not known.
func commandFor(s evidence.Snapshot, known errtable.Error) string {
	if known.Field != "" && s.Container != "" {
		return showSpec(s, s.Container, known.Field)
	}
	host, node := cmp.Or(known.Host, evidence.RegistryOf(cmp.Or(s.Failure.Image, s.Image))), ""
	hostname, _, _ := strings.Cut(host, ":")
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

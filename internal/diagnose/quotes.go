package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// The functions in this file add what the logs say to a cause.

// loggedFailure returns the kubelet's latest word that its work on the pod has failed, unless the pod has got further since.
func loggedFailure(s evidence.Snapshot) (evidence.Quote, bool) {
	pod := s.InRuntime()
	for _, q := range s.Quotes {
		gotFurther := s.Volumes.Began.After(q.Last) ||
			slices.ContainsFunc(pod.Sandboxes, func(made evidence.Sandbox) bool { return made.Ready && made.Created.After(q.Last) }) ||
			slices.ContainsFunc(pod.Containers, func(made evidence.Container) bool { return made.Created.After(q.Last) })
		if q.Fails && !gotFurther {
			return q, true
		}
	}
	return evidence.Quote{}, false
}

// proveLoggedLoop explains a pod on which the kubelet keeps failing without a call that crilens sees. No rule knows that
// failure, so the kubelet's own words are the answer.
func proveLoggedLoop(s evidence.Snapshot) (Cause, bool) {
	q, logged := loggedFailure(s)
	// Each run of a container may fail in the same way. That is a crash loop, which the pod's status is about to show.
	runs := 1
	for _, c := range s.InRuntime().Containers {
		runs = max(runs, int(c.Attempt)+1)
	}
	if !logged || q.Count <= runs || s.Age() < ProvenWithin || !s.Call.IsZero() || s.Failure.Error != "" || s.Node.Now.Sub(q.Last) > evidence.RetryWindow {
		return Cause{}, false
	}
	return withError(s, Cause{
		Summary:  "the kubelet keeps failing on the pod",
		Advice:   "act on the error; the kubelet keeps trying, and the pod goes on once it succeeds" + inEvents(s),
		Command:  podEvents(s),
		Evidence: []Fact{{Text: fmt.Sprintf("the kubelet has logged the same failure %d times, last %s ago", q.Count, safetext.Duration(s.Node.Now.Sub(q.Last)))}},
	}, ""), true
}

// withQuotes adds the kernel's line about the pod, and a daemon's if it tells of a failure or the cause says little.
func (c Cause) withQuotes(s evidence.Snapshot) Cause {
	daemon := slices.IndexFunc(s.Quotes, func(q evidence.Quote) bool { return q.Source != evidence.KernelLog })
	// The runtime does some work on the side, such as cleaning up after an exit. Only its log shows that this keeps failing.
	repeated := slices.IndexFunc(s.Quotes, func(q evidence.Quote) bool {
		return q.Source == evidence.RuntimeLog && q.Count > 1 && len(redact.Reasons(q.Text)) > 0
	})
	if repeated >= 0 && (c.Code == "runtime-blocked" || c.Code == Unknown) {
		c.Quotes = append(c.Quotes, s.Quotes[repeated])
		c.Summary += "; the runtime keeps logging: " + s.Quotes[repeated].Text
	} else if q, logged := loggedFailure(s); logged && !c.Is(Benign) && c.Progress == nil {
		if c.Quotes = append(c.Quotes, q); c.Code == Unknown {
			c.Summary += "; the kubelet says: " + q.Text
		}
	} else if daemon >= 0 && c.Is(Symptom) {
		c.Quotes = append(c.Quotes, s.Quotes[daemon])
	}
	if i := slices.IndexFunc(s.Quotes, func(q evidence.Quote) bool { return q.Source == evidence.KernelLog }); i >= 0 {
		if c.Quotes = append(c.Quotes, s.Quotes[i]); c.Is(Symptom) {
			c.Summary += "; the kernel logs: " + s.Quotes[i].Text
		}
	}
	return c
}

// containerQuote returns the line that says most in the newest run of a pod's container that has printed anything.
func containerQuote(s evidence.Snapshot, uid, name string) (evidence.Quote, bool) {
	for _, c := range slices.Backward(cmp.Or(s.Node.Runtime.Pods[uid], &evidence.RuntimePod{}).Containers) {
		if q, printed := s.Node.Logs.Containers[c.ID]; printed && c.Name == name {
			return q, true
		}
	}
	return evidence.Quote{}, false
}

// withOutput quotes the log of the step's own container, for a cause whose command shows that log. It is the
// container's own word, and so never changes the code.
func (c Cause) withOutput(s evidence.Snapshot) Cause {
	q, printed := containerQuote(s, s.Pod.UID, s.Container)
	if !printed {
		return c
	}
	if c.Quotes = append(c.Quotes, q); q.Fails {
		c.Summary += "; its log says: " + q.Text
	}
	if q.Fails && c.OperatorAdvice == "" && len(c.Evidence) == 1 {
		c.Advice = "mend what its log reports; for the whole log"
	}
	return c
}

// inEvents leads to the command that shows the pod's events. It sends people there for the error only if that is not quoted.
func inEvents(s evidence.Snapshot) string {
	if _, logged := loggedFailure(s); logged {
		return "; to see each attempt"
	}
	return "; the pod's events have the kubelet's error"
}

// adviseOperator sends the operator to a daemon's log only if crilens cannot read that.
func (c *Cause) adviseOperator(s evidence.Snapshot, advice string, log evidence.LogSource) {
	switch {
	case slices.Contains(s.Node.Logs.Read, log) && s.Pod.UID != "":
		c.OperatorAdvice, c.Command = advice+"; to print all that was seen and logged", command("crilens", "explain", "--verbose", s.Pod.String())
	case log == evidence.KubeletLog:
		c.OperatorAdvice, c.Command = advice+"; read the kubelet's log", kubeletLog(s, s.Pod.Name)
	default:
		c.OperatorAdvice, c.Command = advice+"; read the runtime's log", runtimeLog(s, s.Pod.Name)
	}
}

// logFacts lists all that was logged of the pod, and why a log is missing.
func logFacts(s evidence.Snapshot, whole bool) []Fact {
	facts := asFacts(s.Node.Logs.Unread...)
	for _, q := range quoteViews(s.Quotes, whole) {
		facts = append(facts, Fact{Text: fmt.Sprintf("%s, %s: %s", q.Source, english.Plural(q.Count, "time", ""), q.Text)})
	}
	return facts
}

// QuoteView is a quote for a reader. Only one who may read logs gets it whole.
func QuoteView(q evidence.Quote, whole bool) view.Quote {
	if whole {
		q.Text = cmp.Or(q.Whole, q.Text)
	}
	return view.Quote{Source: q.Source, Text: q.Text, Count: q.Count, Time: q.Last}
}

func quoteViews(quotes []evidence.Quote, whole bool) (views []view.Quote) {
	for _, q := range quotes {
		views = append(views, QuoteView(q, whole))
	}
	return views
}

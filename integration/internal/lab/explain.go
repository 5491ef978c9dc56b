package lab

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// The types here are written from the documented JSON rather than imported, so that a renamed key fails a test.

// Header starts the JSON of both commands.
type Header struct {
	SchemaVersion int    `json:"schemaVersion"`
	Node          string `json:"node"`
	Source        string `json:"source"`
}

// Explanation is the output of crilens explain -o json. Absent parts are zero.
type Explanation struct {
	Header
	PodReport
}

// Status is the output of crilens status -o json.
type Status struct {
	Header
	NodeCauses []Cause     `json:"nodeCauses"`
	Pods       []PodReport `json:"pods"`
}

// PodReport is what crilens says about one pod.
type PodReport struct {
	Pod struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
		UID       string `json:"uid"`
	} `json:"pod"`
	State         string    `json:"state"`
	Step          string    `json:"step"`
	Container     string    `json:"container"`
	Since         time.Time `json:"since"`
	Attempts      int       `json:"attempts"`
	BudgetSeconds float64   `json:"budgetSeconds"`
	OverBudget    bool      `json:"overBudget"`
	Progress      Progress  `json:"progress"`
	Cause         Cause     `json:"cause"`
	Doing         string    `json:"doing"`
	Timeline      []Step    `json:"timeline"`
	TraceID       string    `json:"traceID"`
}

// Progress is how far a step has come.
type Progress struct {
	Phase      string  `json:"phase"`
	Done       float64 `json:"done"`
	Total      float64 `json:"total"`
	Unit       string  `json:"unit"`
	ETASeconds float64 `json:"etaSeconds"`
}

// Cause is why a pod or the node is stuck.
type Cause struct {
	Code     string     `json:"code"`
	Summary  string     `json:"summary"`
	Advice   string     `json:"advice"`
	Command  string     `json:"command"`
	Evidence []Evidence `json:"evidence"`
	Chain    []Hop      `json:"chain"`
	Quotes   []Quote    `json:"quotes"`
}

// Hop is one party in a chain of waits.
type Hop struct {
	Text, Kind, Name, Proof, State, Pod, Unit string
	PID                                       int
}

// Quote is a line of a log.
type Quote struct {
	Source, Text string
	Count        int
}

// Evidence is one fact behind a cause.
type Evidence struct {
	Text string `json:"text"`
	PID  int    `json:"pid"`
	Path string `json:"path"`
}

// Step is an entry of a pod's timeline.
type Step struct {
	Step    string    `json:"step"`
	Start   time.Time `json:"start"`
	Seconds float64   `json:"seconds"`
	Outcome string    `json:"outcome"`
}

// Find returns a pod's row.
func (s Status) Find(pod *corev1.Pod) (PodReport, bool) {
	for _, report := range s.Pods {
		if report.Pod.Namespace == pod.Namespace && report.Pod.Name == pod.Name {
			return report, true
		}
	}
	return PodReport{}, false
}

// Views returns the node and, if it has the proxy, a view of it whose Status, Explain and waits for a cause take
// snapshots. One fault then serves to test both.
func (n *Node) Views() []*Node {
	if n.Source() != "proxy" {
		return []*Node{n}
	}
	view := *n
	view.snapshots = true
	return []*Node{n, &view}
}

// Status runs crilens status -o json, with any further flags.
func (n *Node) Status(flags ...string) (status Status) {
	n.t.Helper()
	n.check(n.crilensJSON(&status, append([]string{"status"}, flags...)...), "crilens status")
	return status
}

// Explain runs crilens explain -o json for the pod.
func (n *Node) Explain(pod *corev1.Pod) (explanation Explanation) {
	n.t.Helper()
	n.check(n.crilensJSON(&explanation, "explain", pod.Namespace+"/"+pod.Name), "crilens explain")
	return explanation
}

// WaitExplain waits until the pod's explanation satisfies a condition, and returns it.
func (n *Node) WaitExplain(pod *corev1.Pod, what string, satisfied func(Explanation) bool) (explanation Explanation) {
	n.t.Helper()
	n.Eventually(fmt.Sprintf("explain %s shows %s", pod.Name, what), func() error {
		explanation = Explanation{}
		if err := n.crilensJSON(&explanation, "explain", pod.Namespace+"/"+pod.Name); err != nil || satisfied(explanation) {
			return err
		}
		// Each look starts a process and has crilens read all of /proc.
		time.Sleep(500 * time.Millisecond)
		return fmt.Errorf("it shows %+v", explanation)
	})
	n.record(pod, explanation.Cause.Code, explanation.Source)
	return explanation
}

// WaitCause waits until explain gives the pod this cause.
func (n *Node) WaitCause(pod *corev1.Pod, code string) Explanation {
	n.t.Helper()
	return n.WaitExplain(pod, "cause "+code, func(e Explanation) bool { return e.Cause.Code == code })
}

func (n *Node) crilensJSON(into any, args ...string) error {
	n.t.Helper()
	argv := append(append([]string{"crilens"}, args...), "-o", "json")
	if n.snapshots {
		argv = append(argv, "--admin-socket=/run/none.sock")
	}
	result := n.Try(argv...)
	if result.Status != 0 {
		return fmt.Errorf("exit status %d: %s", result.Status, strings.TrimSpace(result.Stderr))
	}
	if err := json.Unmarshal([]byte(result.Stdout), into); err != nil {
		return fmt.Errorf("%w in %s", err, result.Stdout)
	}
	return nil
}

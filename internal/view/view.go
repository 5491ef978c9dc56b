// Package view holds the answers of status and explain. Their JSON form is a public interface: fields are only added.
package view

import (
	"fmt"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// SchemaVersion changes only if a field changes its meaning.
const SchemaVersion = 1

// Source says whether the kubelet's calls were seen.
type Source string

// The sources.
const (
	Proxy    Source = "proxy"
	Snapshot Source = "snapshot"
	// Observer is a crilens that runs in observe mode.
	Observer Source = "observer"
	// API is an answer of the kubectl plugin that rests on the API server alone.
	API Source = "api"
)

// Header opens both answers.
type Header struct {
	SchemaVersion int       `json:"schemaVersion"`
	Node          string    `json:"node"`
	Source        Source    `json:"source,omitempty"`
	Time          time.Time `json:"time"` // ages count up to this moment
	// Notes say what could not be seen, such as an API server that is away or a kubelet that bypasses the proxy.
	Notes []string `json:"notes,omitempty"`
}

// Status is the answer of status. Pods are ordered worst first.
type Status struct {
	Header
	NodeCauses []NodeCause `json:"nodeCauses"`
	Pods       []Pod       `json:"pods"`
}

// Explanation is the answer of explain.
type Explanation struct {
	Header
	Pod
	// History has the pod's earlier steps that passed their budgets.
	History []SlowStep `json:"history,omitempty"`
}

// NodeCause is trouble of the whole node, or one cause that holds up several pods.
type NodeCause struct {
	Cause
	Step step.Name `json:"step,omitempty"`
	// StepID is set for a call about the whole node.
	StepID step.ID   `json:"stepID,omitempty"`
	Since  time.Time `json:"since,omitzero"`
	Pods   []PodRef  `json:"pods,omitempty"`
}

// PodRef names a pod.
type PodRef = evidence.PodRef

// Pod is one pod, and the step that holds it up if there is one.
type Pod struct {
	Ref   PodRef            `json:"pod"`
	State evidence.PodState `json:"state"`
	// Finished is set for a pod that ran to its end and has not been deleted. Its state is gone.
	Finished bool `json:"finished,omitempty"`

	Step step.Name `json:"step,omitempty"`
	// StepID is the same in all that tells of this step, also in the history.
	StepID    step.ID   `json:"stepID,omitempty"`
	Container string    `json:"container,omitempty"`
	Since     time.Time `json:"since,omitzero"`
	// StartUnknown is set when the start of the step was not witnessed, and may be earlier than Since.
	StartUnknown bool `json:"atLeast,omitempty"`
	Attempts     int  `json:"attempts,omitempty"`
	// RanSeconds is the time of all attempts, without the time between them. It is absent if there was only one.
	RanSeconds float64 `json:"ranSeconds,omitempty"`
	// BudgetSeconds includes any time that the caller granted. It is absent for a step without a budget.
	BudgetSeconds float64   `json:"budgetSeconds,omitempty"`
	OverBudget    bool      `json:"overBudget"`
	Progress      *Progress `json:"progress,omitempty"`
	Cause         *Cause    `json:"cause,omitempty"`
	// Doing says what a step that is within its budget waits for. If it goes on past the budget, that is its cause.
	Doing string `json:"doing,omitempty"`
	// Seen is all the evidence, whether or not it proves the cause. Only a verbose explain has it.
	Seen []Fact `json:"seen,omitempty"`

	// Timeline has the steps of the latest start, restart or termination, and of an unfinished start before it.
	Timeline []Step `json:"timeline,omitempty"`
	TraceID  string `json:"traceID,omitempty"`
}

// Progress is how far a step has come. Total is absent when it is not known.
type Progress struct {
	Phase      string  `json:"phase,omitempty"`
	Done       int64   `json:"done"`
	Total      int64   `json:"total,omitempty"`
	Unit       string  `json:"unit,omitempty"` // "bytes", "files" or "percent"
	ETASeconds float64 `json:"etaSeconds,omitempty"`
}

// Code is the stable name of a cause. docs/causes.md describes each.
type Code string

// Cause says why a step takes so long.
type Cause struct {
	Code    Code   `json:"code"`
	Summary string `json:"summary"`
	Advice  string `json:"advice,omitempty"`
	// Command is the one in which Advice ends, if it does.
	Command  string `json:"command,omitempty"`
	Evidence []Fact `json:"evidence,omitempty"`
	// Chain leads from what the step waits for to whoever must act next.
	Chain  []Hop   `json:"chain,omitempty"`
	Quotes []Quote `json:"quotes,omitempty"`
	// Failing is set for a fault that raises no warning, as the kubelet reports it already or the pod is not stuck.
	Failing bool `json:"failing,omitempty"`
	// Lasting is set for a fault that waiting will not mend.
	Lasting bool `json:"lasting,omitempty"`
	// WaitsFor, such as "a finalizer", says what the pod waits for where the name of its step does not.
	WaitsFor string `json:"waitsFor,omitempty"`
}

// Fact is one line of evidence. Text is complete by itself; PID and Path repeat its subject for programs.
type Fact struct {
	Text string `json:"text"`
	PID  int    `json:"pid,omitempty"`
	Path string `json:"path,omitempty"`
}

// Hop is one party in a chain of waits. Text goes on from the hop before, and the other fields repeat it for programs.
type Hop struct {
	Text string       `json:"text"`
	Kind waitfor.Kind `json:"kind"`
	Name string       `json:"name,omitempty"`
	// Verb and Proof are about the wait of the hop before for this one.
	Verb  waitfor.Verb  `json:"verb,omitempty"`
	Proof waitfor.Proof `json:"proof,omitempty"`
	State waitfor.State `json:"state,omitempty"`
	PID   int           `json:"pid,omitempty"`
	// Pod is NAMESPACE/NAME, and Unit the systemd unit of a process that is in none.
	Pod  string `json:"pod,omitempty"`
	Unit string `json:"unit,omitempty"`
}

// Quote is a line of a log. Count is how often it has come, and Time when it last did.
type Quote struct {
	Source evidence.LogSource `json:"source"`
	Text   string             `json:"text"`
	Count  int                `json:"count"`
	Time   time.Time          `json:"time,omitzero"`
}

// Detail is how much an explanation is to show.
type Detail struct {
	// Verbose adds all that was seen. Logs has the lines of logs quoted whole, for a reader at a terminal.
	Verbose, Logs bool
}

// Step is one bar of the waterfall. Outcome is absent while it runs.
type Step struct {
	Step         step.Name    `json:"step"`
	Container    string       `json:"container,omitempty"`
	Start        time.Time    `json:"start"`
	Seconds      float64      `json:"seconds"`
	StartUnknown bool         `json:"atLeast,omitempty"`
	Outcome      step.Outcome `json:"outcome,omitempty"`
	Error        string       `json:"error,omitempty"`
	// Unaccounted is set for a time in which no call could be seen, and nothing else showed what went on.
	Unaccounted bool `json:"unaccounted,omitempty"`
	// Parts split a slow step, as far as inspections saw it.
	Parts []Part `json:"parts,omitempty"`
}

// Part is a stretch of a step, such as one CNI plugin or the unpacking of an image.
type Part struct {
	Name    string    `json:"name"`
	Start   time.Time `json:"start"`
	Seconds float64   `json:"seconds"`
}

// Health is what an observer can see, for doctor, install and readiness probes.
type Health struct {
	Version string `json:"version"`
	Node    string `json:"node"`
	// KubeletPID is zero when no kubelet process was found.
	KubeletPID int `json:"kubeletPID,omitempty"`
	// KubeletConnected is set when the kubelet's calls come through a relay.
	KubeletConnected bool `json:"kubeletConnected"`
	// KubeletAwaited is set while a kubelet runs that is too new to this observer to tell which way it goes.
	KubeletAwaited bool `json:"kubeletAwaited,omitempty"`
	// APIConnecting is set until the first attempt to reach the API server has ended.
	APIConnecting bool `json:"apiConnecting,omitempty"`
	// The errors are empty while that part works.
	RuntimeError string `json:"runtimeError,omitempty"`
	APIError     string `json:"apiError,omitempty"`
	TracingError string `json:"tracingError,omitempty"`
	HistoryError string `json:"historyError,omitempty"`
	// StuckProbes have a read that has not returned for long.
	StuckProbes []StuckProbe `json:"stuckProbes,omitempty"`
}

// StuckProbe is a probe, and for how long one of its reads has been outstanding.
type StuckProbe struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
}

// NoSuchPod is the error for a name that matches no pod, or pods in several namespaces.
type NoSuchPod struct {
	Name      string   `json:"name"`
	Ambiguous bool     `json:"ambiguous,omitempty"`
	Near      []string `json:"near,omitempty"` // as NAMESPACE/POD
	// Unsure means that the API server could not be read, and may have such a pod.
	Unsure bool `json:"unsure,omitempty"`
}

func (e *NoSuchPod) Error() string {
	near := strings.Join(e.Near, ", ")
	switch {
	case e.Ambiguous:
		return fmt.Sprintf("%q is the name of pods in several namespaces; say which: %s", e.Name, near)
	case e.Unsure && near == "":
		return fmt.Sprintf("no pod %q runs on this node, and the API server cannot be read to see if one should", e.Name)
	case near != "":
		return fmt.Sprintf("no pod %q on this node; did you mean %s?", e.Name, near)
	}
	return fmt.Sprintf("no pod %q on this node; \"crilens status --all\" lists them", e.Name)
}

package view

import (
	"time"

	"github.com/crilens/crilens/internal/pod/step"
)

// Unaccounted stands among the steps of a start for the time in which crilens could not see what went on.
const Unaccounted step.Name = "Unaccounted"

// StartSteps are those among which a start's time is shared out. The history keeps figures in this order, so a new step
// goes at the end.
var StartSteps = [...]step.Name{
	step.Scheduling, step.VolumeSetup, step.RunPodSandbox, step.PullQueue, step.PullImage, step.CreateContainer, step.StartContainer,
	step.InitContainer, step.PostStartHook, step.Readiness, step.KubeletWait, Unaccounted,
}

// Start is one pod's way from its creation until it was first Ready.
type Start struct {
	UID string `json:"uid"`
	// Ready is when it ended, in seconds since 1970.
	Ready int64 `json:"ready"`
	// Workload is NAMESPACE/KIND/NAME, and Image that of the first container.
	Workload string `json:"workload"`
	Image    string `json:"image"`
	Node     string `json:"node"`
	// Millis has the time of each of StartSteps. Together they are the whole start.
	Millis [len(StartSteps)]int64 `json:"ms"`
}

// Starts is the answer of starts.
type Starts struct {
	Header
	// By is "workload", "image" or "node".
	By    string    `json:"by"`
	Since time.Time `json:"since"`
	// CompareSeconds is how much earlier the period is with which this one is compared, if it is.
	CompareSeconds float64 `json:"compareSeconds,omitempty"`
	// Groups has the slowest first or, in a comparison, the one that has changed most.
	Groups []StartGroup `json:"groups"`
}

// StartGroup is the starts of one workload, image or node.
type StartGroup struct {
	Name string `json:"name"`
	StartTimes
	// Before is absent if the earlier period had no such start, and Change if no step has changed much since.
	Before *StartTimes  `json:"before,omitempty"`
	Change *StartChange `json:"change,omitempty"`
}

// StartTimes sums up some starts. Steps has each step's mean in seconds, and these add up to MeanSeconds.
type StartTimes struct {
	Count         int                   `json:"count"`
	MedianSeconds float64               `json:"medianSeconds"`
	P95Seconds    float64               `json:"p95Seconds"`
	MeanSeconds   float64               `json:"meanSeconds"`
	Steps         map[step.Name]float64 `json:"steps"`
}

// StartChange is the step whose mean has changed most, by how much, and on which nodes.
type StartChange struct {
	Step    step.Name `json:"step"`
	Seconds float64   `json:"seconds"`
	Nodes   []string  `json:"nodes"`
}

// StartList is the starts of one node, for the kubectl plugin to sum up.
type StartList struct {
	Header
	Starts []Start `json:"starts"`
}

package kube

import (
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/view"
)

const (
	// Component is the source of crilens's events.
	Component = "crilens"

	// warningVersion changes only if a field changes its meaning.
	warningVersion = 1
)

// annotations has the key under which an event of each type has its fields.
var annotations = map[string]string{corev1.EventTypeWarning: "crilens/warning", corev1.EventTypeNormal: "crilens/progress"}

// Warning is the message of an event about a step that is over its budget, or of a StepProgress, as fields. It tells its
// reader no more than the message may.
type Warning struct {
	Version int `json:"version"`
	// PodUID is set in the Node's event.
	PodUID        string         `json:"podUID,omitempty"`
	Step          string         `json:"step"`
	Container     string         `json:"container,omitempty"`
	Since         time.Time      `json:"since"`
	StartUnknown  bool           `json:"atLeast,omitempty"`
	Attempts      int            `json:"attempts,omitempty"`
	BudgetSeconds float64        `json:"budgetSeconds"`
	Code          string         `json:"code"`
	Summary       string         `json:"summary"`
	Advice        string         `json:"advice,omitempty"`
	Command       string         `json:"command,omitempty"`
	Evidence      []string       `json:"evidence,omitempty"`
	Progress      *view.Progress `json:"progress,omitempty"`
	// SetsPodStuck says that the pod has that condition for as long as the warning holds.
	SetsPodStuck bool `json:"setsPodStuck,omitempty"`
}

// Annotations are those of the warning's event, which has that type.
func (w Warning) Annotations(eventType string) map[string]string {
	w.Version = warningVersion
	data, _ := json.Marshal(w) // the times and numbers of a step always encode
	return map[string]string{annotations[eventType]: string(data)}
}

// WarningOf reads an event's annotations. ok is false if they have no warning of this version. Whoever may write events
// can forge one, so its text is not safe to print.
func WarningOf(e *corev1.Event) (w Warning, ok bool) {
	err := json.Unmarshal([]byte(e.Annotations[annotations[e.Type]]), &w)
	return w, err == nil && w.Version == warningVersion && e.Source.Component == Component
}

package evidence

import (
	"slices"
	"time"

	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/logtext"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

// A LogSource is who has written a line.
type LogSource string

// The sources of the node's own logs. That of a container's log is "container NAME".
const (
	KubeletLog LogSource = "kubelet"
	RuntimeLog LogSource = "runtime"
	KernelLog  LogSource = "kernel"
)

// Logs is what was read of the node's logs, beside each step's Quotes.
type Logs struct {
	// Read has the node's own logs that are followed. Unread says of each other why it is not.
	Read   []LogSource
	Unread []string
	// Containers has, by a container's ID, the line that says most in the end of its log.
	Containers map[string]Quote
}

// A Quote is a line of a log, and how often it has come. Lines that differ only in numbers are one.
type Quote struct {
	Source LogSource
	// Text is what may be written down: the recognised words of the line or, of a container's, only which common error it is.
	// Whole is for a terminal, and is never encoded.
	Text  string
	Whole string `json:"-"`
	Count int
	Last  time.Time
	// Fails is set if the line says that the kubelet's work on the pod has failed, or if a container's line is a common
	// error. Row is the name that the table of errors has for the kubelet's, if any.
	Fails bool
	Row   string
	// Volume is the one that the kubelet has failed to set up: its name in the pod, or that of its PersistentVolume.
	Volume string
	// Busy is the path that the line calls busy. It is only to be looked up.
	Busy string `json:"-"`
}

// PodLogsDir is where the kubelet has the runtime keep the containers' logs, unless it is told otherwise.
const PodLogsDir = "/var/log/pods"

// QuoteOutput quotes the line that says most in the end of what a container has printed, if there is any.
func QuoteOutput(container string, lines []string) (Quote, bool) {
	line, count := logtext.Telling(lines)
	return Quote{
		Source: LogSource("container " + container), Text: redact.Output(line), Whole: redact.Error(safetext.Abridge(line)),
		Count: count, Fails: len(redact.Reasons(line)) > 0,
	}, count > 0
}

// An Event is one of the kubelet's. Error is its message for the table of errors, and may not be written down.
type Event struct {
	Quote
	Reason, Container, Error string
}

// Event returns the latest with that reason on the step's container.
func (s Snapshot) Event(reason string) (Event, bool) {
	for _, e := range slices.Backward(s.Events) {
		if e.Reason == reason && e.Container == s.Container {
			return e, true
		}
	}
	return Event{}, false
}

var failedVolume = lazy.Regexp(`^\w+Volume\.\w+ failed for volume "([\w.-]+)"|^Multi-Attach error for volume "([\w.-]+)"`)

// FailedVolume returns the volume that an error of the kubelet or of the attach controller is about, if any.
func FailedVolume(text string) string {
	if m := failedVolume().FindStringSubmatch(text); m != nil {
		return m[1] + m[2]
	}
	return ""
}

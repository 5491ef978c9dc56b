package logs

import (
	"cmp"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

// maxLine is more than any error that is worth reading.
const maxLine = 8 << 10

// A line is one entry of a log. Its Quote has no text until one is asked for.
type line struct {
	evidence.Quote
	// raw is all of it. message and failure are what the program was doing and the error, and pod is its field of that name.
	raw, message, failure, pod string
	shape                      string
	// failing is higher the nearer the line is to what keeps the pod from getting on, and zero if it does not say that.
	failing int
}

// failures begin the kubelet's messages after which it gives up on a pod until its next try. The first sums up the others.
var failures = []string{"Error syncing pod", "CreatePodSandbox for pod failed", "Failed to stop sandbox", "Error processing volume", "Operation for "}

var (
	// header matches a warning or an error from klog, from logrus, and from the kubelet as JSON, and captures its time.
	header = regexp.MustCompile(`^(?:[WEF](\d{4} [\d:.]{15}) +\d+ \S+\] |time="([^"]+)" level=(?:warning|error|fatal) |\{"ts":(\d{13})(?:.*"err":))`)
	// field matches a quoted value with its key, if it has one. Matched from the left, no value can pass for a key.
	field = regexp.MustCompile(`(?:"?([\w.]+)"?[=:])?("(?:[^"\\]|\\.)*")`)
	// volumeOperation matches the parts of the volume manager's errors that only repeat names.
	volumeOperation = regexp.MustCompile(`^Operation for .*? Error: | \(UniqueName: .*?\(UID: "[^"]*"\) ?`)
	// onlyWaited matches the errors that tell of a back-off, or that the wait for the volumes has run out, and not why.
	onlyWaited = regexp.MustCompile(`BackOff: |volumes=\[[^\]]*\]: context (?:deadline exceeded|canceled)$`)
	// ownOutput matches an error that may have a command, a variable, or what one of the pod's programs has printed.
	ownOutput = regexp.MustCompile(`(?i)hook|probe|exec|exited with|&Container\{`)
	spec      = regexp.MustCompile(`&Container\{.*\}`)
)

// troubleIn yields the warnings and errors of a daemon's log, but for those that only tell of a wait.
func troubleIn(text string, now time.Time) iter.Seq[line] {
	return func(yield func(line) bool) {
		for text != "" {
			var raw string
			raw, text, _ = strings.Cut(text, "\n")
			// klog writes a value of several lines between < and >, each after a tab.
			for strings.HasSuffix(raw, "=<") {
				value, rest, _ := strings.Cut(text, "\n >")
				end, rest, _ := strings.Cut(rest, "\n")
				raw, text = raw[:len(raw)-1]+strconv.Quote(strings.Join(strings.Fields(value), " "))+end, rest
			}
			if l, ok := parse(raw, now); ok && !onlyWaited.MatchString(l.failure) && !yield(l) {
				return
			}
		}
	}
}

func parse(raw string, now time.Time) (l line, ok bool) {
	m := header.FindStringSubmatch(raw)
	if m == nil || len(raw) > maxLine {
		return l, false
	}
	l.raw, l.Last = strings.Clone(raw), timeOf(m, now)
	body := strings.TrimPrefix(l.raw, m[0])
	if m[1] != "" && !strings.HasPrefix(body, `"`) {
		l.message, l.failure = body, volumeOperation.ReplaceAllString(body, "")
		body = ""
	} else if m[3] != "" {
		body = l.raw
	}
	for _, f := range field.FindAllStringSubmatch(body, -1) {
		switch value, _ := strconv.Unquote(f[2]); f[1] {
		case "":
			l.message = cmp.Or(l.message, value)
		case "msg":
			l.message = value
		case "err", "error":
			l.failure = value
		case "pod", "podUID":
			l.pod = value
		}
	}
	l.failing = min(2, 1+slices.IndexFunc(failures, func(start string) bool { return strings.HasPrefix(l.message, start) }))
	if body == "" {
		l.message = ""
	}
	return l, true
}

// timeOf reads the time in a header. klog gives no year.
func timeOf(m []string, now time.Time) time.Time {
	if at, err := time.ParseInLocation("2006 0102 15:04:05", fmt.Sprint(now.Year(), " ", m[1]), time.Local); err == nil {
		if at.After(now.AddDate(0, 1, 0)) {
			return at.AddDate(-1, 0, 0)
		}
		return at
	}
	if millis, err := strconv.ParseInt(m[3], 10, 64); err == nil {
		return time.UnixMilli(millis)
	}
	at, _ := time.Parse(time.RFC3339, m[2]) // a line with no time is forgotten at once
	return at
}

// quote takes the secrets out of the line, once.
func (l *line) quote() evidence.Quote {
	if l.Whole != "" {
		return l.Quote
	}
	whole := spec.ReplaceAllString(strings.Trim(l.message+": "+l.failure, ": "), "…")
	reason := redact.Reported(cmp.Or(l.failure, l.message))
	if l.Whole, l.Text = redact.Error(safetext.Abridge(whole)), redact.Logged(reason); ownOutput.MatchString(l.message + l.failure) {
		l.Text = redact.Output(cmp.Or(l.failure, l.message))
	}
	l.Busy = evidence.BusyPath(l.message + ": " + l.failure)
	if l.Fails = l.failing > 0; l.Fails {
		known, _ := errtable.Match(reason)
		l.Row, l.Volume = known.Name, evidence.FailedVolume(l.failure)
	}
	return l.Quote
}

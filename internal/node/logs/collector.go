// Package logs reads what the kubelet, the runtime, the kernel and containers have said of the pods that need explaining.
// All of that text is untrusted, and may hold secrets: it leaves this package only as a Quote.
package logs

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/logtext"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

// maxQuotes bounds what is kept of one pod.
const maxQuotes = 6

// A Collector goes on in each log from where it stopped, so keep one for all inspections. Only BlockedSince is safe for
// concurrent use.
type Collector struct {
	enabled          bool
	kubelet, runtime follower
	kernel           try.One[[]line]
	containers       try.One[map[string]evidence.Quote]
	// said has the latest of each different line, by pod UID.
	said map[string][]*line
}

// New returns a Collector, which unless enabled reads nothing and says so.
func New(enabled bool) *Collector { return &Collector{enabled: enabled, said: map[string][]*line{}} }

// BlockedSince returns when the oldest outstanding read began; zero if there is none.
func (co *Collector) BlockedSince() time.Time {
	return try.Oldest(&co.kubelet.read, &co.runtime.read, &co.kernel, &co.containers)
}

// Gather finds Node.Logs and each step's Quotes. It needs the evidence of the collector of processes. While no step
// needs explaining it reads nothing, and repeats what it has.
func (co *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if !co.enabled {
		return func(to *evidence.Inspection) { to.Node.Logs.Unread = []string{"no log is read: probes.logs is false"} }, nil
	}
	if in.NeedsExplaining() {
		co.kubelet.start(view, in.Node.Host.Kubelet.PID)
		co.runtime.start(view, in.Node.Host.Runtime.PID)
		co.kernel.Start(nil, readKernel)
		files := containerLogs(view, in)
		co.containers.Start(nil, func() map[string]evidence.Quote { return readContainers(files) })
		try.WaitAll(ctx, evidence.InspectionLimit, &co.kubelet.read, &co.runtime.read, &co.kernel, &co.containers)
	}

	var logs evidence.Logs
	logs.Containers, _ = co.containers.Latest()
	kernel, _ := co.kernel.Latest()
	co.takeIn(&logs, evidence.KubeletLog, &co.kubelet, in)
	co.takeIn(&logs, evidence.RuntimeLog, &co.runtime, in)
	if kernel == nil && in.NeedsExplaining() {
		logs.Unread = append(logs.Unread, "the kernel's log is not read: it is empty, or crilens lacks CAP_SYSLOG")
	}
	quotes := make([][]evidence.Quote, len(in.Steps))
	for i, s := range in.Steps {
		quotes[i] = quotesOf(s, slices.Concat(co.said[s.Pod.UID], kernelLinesOf(s, co.said[s.Pod.UID], kernel)))
	}
	return func(to *evidence.Inspection) {
		to.Node.Logs = logs
		for i := range quotes {
			to.Steps[i].Quotes = quotes[i]
		}
	}, nil
}

// takeIn gives a daemon's new lines to the pods that they are about, and forgets those that the kubelet would have repeated.
func (co *Collector) takeIn(logs *evidence.Logs, source evidence.LogSource, f *follower, in evidence.Inspection) {
	text, err := f.take()
	if err != nil {
		logs.Unread = append(logs.Unread, fmt.Sprintf("the %s's log is not read: %s", source, safetext.Message(err.Error())))
	} else {
		logs.Read = append(logs.Read, source)
	}
	pods := sync.OnceValue(func() owners { return ownersIn(in) })
	for l := range troubleIn(text, in.Node.Now) {
		if uid := pods().of(l); uid != "" {
			l.Source = source
			co.said[uid] = tally(co.said[uid], l)
		}
	}
	for uid, lines := range co.said {
		if co.said[uid] = slices.DeleteFunc(lines, func(l *line) bool { return in.Node.Now.Sub(l.Last) > evidence.BackOff }); len(co.said[uid]) == 0 {
			delete(co.said, uid)
		}
	}
}

// tally counts a line with those of the same shape. A new one takes the place of the one that says least.
func tally(lines []*line, l line) []*line {
	l.Count, l.shape = 1, logtext.Shape(l.message+l.failure)
	if i := slices.IndexFunc(lines, func(old *line) bool { return old.shape == l.shape }); i >= 0 {
		l.Count += lines[i].Count
		lines[i] = &l
		return lines
	}
	slices.SortStableFunc(lines, byWeight)
	return append(lines[:min(len(lines), maxQuotes-1)], &l)
}

// byWeight has the failures first, then what repeats, then the latest.
func byWeight(a, b *line) int {
	return cmp.Or(cmp.Compare(b.failing, a.failing), cmp.Compare(min(b.Count, 2), min(a.Count, 2)), b.Last.Compare(a.Last))
}

// quotesOf leaves out what was said before the step began.
func quotesOf(s evidence.Snapshot, lines []*line) (quotes []evidence.Quote) {
	slices.SortStableFunc(lines, byWeight)
	for _, l := range lines {
		if s.StartUnknown || l.Last.After(s.Since.Add(-time.Second)) {
			quotes = append(quotes, l.quote())
		}
	}
	return quotes
}

// owners tells which pod a daemon's line is about.
type owners struct {
	// byID has a pod's UID for that UID, and for the IDs of its sandboxes and containers.
	byID map[string]string
	// byName has a zero bearer for a name that two pods have, as when a StatefulSet's pod was deleted by force.
	byName map[string]bearer
}

// A bearer is the pod that has a name. What was said of the name before it was made is about an earlier pod.
type bearer struct {
	uid  string
	made time.Time
}

func ownersIn(in evidence.Inspection) owners {
	o := owners{byID: in.Node.Runtime.Owners(in.Steps...), byName: map[string]bearer{}}
	add := func(ref evidence.PodRef, api *corev1.Pod) {
		b := bearer{uid: ref.UID}
		if api != nil {
			b.made = api.CreationTimestamp.Time
		}
		if other, taken := o.byName[ref.String()]; taken && other.uid != ref.UID {
			b = bearer{}
		}
		o.byID[ref.UID], o.byName[ref.String()] = ref.UID, b
	}
	for uid, pod := range in.Node.Pods {
		add(evidence.PodRef{Namespace: pod.API.Namespace, Name: pod.API.Name, UID: uid}, pod.API)
	}
	for _, s := range in.Steps {
		add(s.Pod, s.API)
	}
	return o
}

// podID matches a pod's UID, a static pod's hash, and the ID of a sandbox or a container.
var podID = lazy.Regexp(`[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{64}|[0-9a-f]{32}`)

// of returns the one pod that a line is about. A pod can get any text into its own errors, and so a line that names
// several pods, and has no field that says whose it is, is nobody's.
func (o owners) of(l line) (uid string) {
	switch b := o.byName[l.pod]; {
	case l.podUID != "":
		return o.byID[l.podUID]
	case l.pod != "" && l.Last.Before(b.made):
		return ""
	case l.pod != "":
		return b.uid
	}
	for _, id := range podID().FindAllString(l.raw, -1) {
		if o.byID[id] != "" && uid != "" && o.byID[id] != uid {
			return ""
		}
		uid = cmp.Or(o.byID[id], uid)
	}
	return uid
}

// maxLine is more than any error that is worth reading.
const maxLine = 8 << 10

// A line is one entry of a log. Its Quote has no text until one is asked for.
type line struct {
	evidence.Quote
	// raw is all of it. message and failure are what the program was doing and the error.
	raw, message, failure string
	// pod and podUID are its fields of those names.
	pod, podUID string
	shape       string
	// names are what may tie a line of the kernel to a pod.
	names []string
	// failing is higher the nearer the line is to what keeps the pod from getting on, and zero if it does not say that.
	failing int
}

// failures begin the kubelet's messages after which it gives up on a pod until its next try. The first sums up the others.
var failures = []string{
	"Error syncing pod", "CreatePodSandbox for pod failed", "Failed to stop sandbox", "Error processing volume", "Operation for ",
	"Failed to prepare dynamic resources",
}

var (
	// header matches a warning or an error from klog, from logrus, and from the kubelet as JSON, and captures its time.
	header = lazy.Regexp(`^(?:[WEF](\d{4} [\d:.]{15}) +\d+ \S+\] |time="([^"]+)" level=(?:warning|error|fatal) |\{"ts":(\d{13})(?:.*"err":))`)
	// field matches a quoted value with its key, if it has one. Matched from the left, no value can pass for a key.
	field = lazy.Regexp(`(?:"?([\w.]+)"?[=:])?("(?:[^"\\]|\\.)*")`)
	// volumeOperation matches the parts of the volume manager's errors that only repeat names.
	volumeOperation = lazy.Regexp(`^Operation for .*? Error: | \(UniqueName: .*?\(UID: "[^"]*"\) ?`)
	// onlyWaited matches the errors that tell of a back-off, or that the wait for the volumes has run out, and not why.
	onlyWaited = lazy.Regexp(`BackOff: |volumes=\[[^\]]*\]: context (?:deadline exceeded|canceled)$`)
	// ownOutput matches an error that may have a command, a variable, or what one of the pod's programs has printed.
	ownOutput = lazy.Regexp(`(?i)hook|probe|exec|exited with|&Container\{`)
	spec      = lazy.Regexp(`&Container\{.*\}`)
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
			if l, ok := parse(raw, now); ok && !onlyWaited().MatchString(l.failure) && !yield(l) {
				return
			}
		}
	}
}

func parse(raw string, now time.Time) (l line, ok bool) {
	m := header().FindStringSubmatch(raw)
	if m == nil || len(raw) > maxLine {
		return l, false
	}
	l.raw, l.Last = strings.Clone(raw), timeOf(m, now)
	body := strings.TrimPrefix(l.raw, m[0])
	if m[1] != "" && !strings.HasPrefix(body, `"`) {
		l.message, l.failure = body, volumeOperation().ReplaceAllString(body, "")
		body = ""
	} else if m[3] != "" {
		body = l.raw
	}
	for _, f := range field().FindAllStringSubmatch(body, -1) {
		switch value, _ := strconv.Unquote(f[2]); f[1] {
		case "":
			l.message = cmp.Or(l.message, value)
		case "msg":
			l.message = value
		case "err", "error":
			l.failure = value
		case "pod":
			l.pod = value
		case "podUID":
			l.podUID = value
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
	whole := spec().ReplaceAllString(strings.Trim(l.message+": "+l.failure, ": "), "…")
	reason := redact.Reported(cmp.Or(l.failure, l.message))
	if l.Whole, l.Text = redact.Error(safetext.Abridge(whole)), redact.Logged(reason); ownOutput().MatchString(l.message + l.failure) {
		l.Text = redact.Output(cmp.Or(l.failure, l.message))
	} else {
		l.Busy = evidence.BusyPath(l.message + ": " + l.failure)
	}
	if l.Fails = l.failing > 0; l.Fails {
		known, _ := errtable.Match(reason)
		l.Row, l.Volume = known.Name, evidence.FailedVolume(l.failure)
	}
	return l.Quote
}

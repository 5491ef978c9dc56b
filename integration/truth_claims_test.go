package integration

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/integration/internal/lab"
)

// outputKind is a place where crilens names causes.
type outputKind string

const (
	inStatus    outputKind = "status"
	inExplain   outputKind = "explain"
	inEvent     outputKind = "an event"
	inCondition outputKind = "PodStuck"
	inHistory   outputKind = "the history"
)

// claim is one cause that crilens gave a pod.
type claim struct {
	output outputKind
	// It speaks of some moment between from and until.
	from, until time.Time
	code        string
	// step and container are where it has the pod. The summary may name another container.
	step, container, summary string
	// warns is set if it calls the pod stuck.
	warns bool
	// overloaded is set if the machine had more work than processors.
	overloaded bool
}

var namedContainer = regexp.MustCompile(`\b(?:container|sidecar) ([a-z]+)`)

// blames returns the container that the claim is about, if it names one.
func (c claim) blames(containers []drawnContainer) string {
	for _, match := range namedContainer.FindAllStringSubmatch(c.summary, -1) {
		if slices.ContainsFunc(containers, func(d drawnContainer) bool { return d.name == match[1] }) {
			return match[1]
		}
	}
	return c.container
}

// claimLog collects the claims about all pods of a node.
type claimLog struct {
	mu    sync.Mutex
	byPod map[types.UID][]claim
	// overloads are the times at which the load average was above the number of processors.
	overloads []time.Time
}

func (l *claimLog) add(uid types.UID, c claim) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byPod == nil {
		l.byPod = map[types.UID][]claim{}
	}
	l.byPod[uid] = append(l.byPod[uid], c)
}

func (l *claimLog) addReport(output outputKind, from, until time.Time, r lab.PodReport) {
	if r.Cause.Code != "" {
		l.add(types.UID(r.Pod.UID), claim{
			output: output, from: from, until: until, code: r.Cause.Code,
			step: r.Step, container: r.Container, summary: r.Cause.Summary, warns: output == inHistory,
		})
	}
}

// of returns the claims about a pod. Call it once all are collected.
func (l *claimLog) of(pod *corev1.Pod) []claim {
	// The load average follows the load with a delay.
	const lag = 20 * time.Second
	claims := l.byPod[pod.UID]
	for i, c := range claims {
		claims[i].overloaded = slices.ContainsFunc(l.overloads, func(at time.Time) bool { return at.After(c.from) && at.Before(c.until.Add(lag)) })
	}
	return claims
}

// pollStatus asks for the status of all pods until ctx ends.
func (l *claimLog) pollStatus(ctx context.Context, n *lab.Node) error {
	for {
		began := time.Now()
		out, err := n.Command(ctx, "crilens", "status", "--all", "-o", "json").Output()
		if ctx.Err() != nil {
			return nil
		}
		var status lab.Status
		if err := cmp.Or(err, json.Unmarshal(out, &status)); err != nil {
			return fmt.Errorf("crilens status: %w", err)
		}
		if status.Source != n.Source() {
			return fmt.Errorf("the status is from the %s, and not the %s", status.Source, n.Source())
		}
		for _, report := range status.Pods {
			l.addReport(inStatus, began, time.Now(), report)
		}
		if err := l.noteOverload(); err != nil {
			return err
		}
		time.Sleep(2 * time.Second)
	}
}

func (l *claimLog) noteOverload() error {
	text, err := os.ReadFile("/proc/loadavg")
	if err != nil {
		return err
	}
	var load float64
	if _, err := fmt.Sscan(string(text), &load); err != nil {
		return err
	}
	if load > float64(runtime.NumCPU()) {
		l.overloads = append(l.overloads, time.Now())
	}
	return nil
}

var wordInCamelCase = regexp.MustCompile(`([a-zA-Z])([A-Z][a-z])`)

// watchConditions sees every PodStuck until ctx ends, however briefly it is set.
func (l *claimLog) watchConditions(ctx context.Context, n *lab.Node) error {
	last := map[types.UID]corev1.PodCondition{}
	// The client's timeout ends each watch. The next begins with the pods as they are.
	for ctx.Err() == nil {
		changes, err := n.Client.CoreV1().Pods(metav1.NamespaceAll).Watch(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		for change := range changes.ResultChan() {
			pod, ok := change.Object.(*corev1.Pod)
			if !ok {
				continue
			}
			if condition := podStuck(pod); condition != last[pod.UID] && condition.Type != "" {
				c := claimInMessage(inCondition, time.Now(), condition.Message)
				c.code, c.warns = strings.ToLower(wordInCamelCase.ReplaceAllString(condition.Reason, "$1-$2")), true
				l.add(pod.UID, c)
			}
			last[pod.UID] = podStuck(pod)
		}
	}
	return nil
}

// eventMessage matches "HEADLINE: SUMMARY (CODE). Try: ADVICE".
var eventMessage = regexp.MustCompile(`^(\w+)(?: for container (\w+))?[^:]*: (.*?) \(([a-z-]+)\)(?:\. |$)`)

// claimInMessage has no code if the message names no cause.
func claimInMessage(output outputKind, at time.Time, message string) claim {
	// A message is written a moment after the inspection, and an event's time is in whole seconds.
	c := claim{output: output, from: at.Add(-3 * time.Second), until: at.Add(time.Second), summary: message}
	if match := eventMessage.FindStringSubmatch(message); match != nil {
		c.step, c.container, c.summary, c.code = match[1], match[2], match[3], match[4]
	}
	return c
}

func (l *claimLog) readEvents(n *lab.Node) {
	for _, event := range n.AllEvents().FromCrilens() {
		c := claimInMessage(inEvent, cmp.Or(event.LastTimestamp, event.CreationTimestamp).Time, event.Message)
		if c.warns = event.Type == corev1.EventTypeWarning; c.warns {
			c.code = cmp.Or(c.code, "unknown")
		}
		if c.code != "" {
			l.add(event.InvolvedObject.UID, c)
		}
	}
}

func (l *claimLog) readHistory(t *testing.T, n *lab.Node) {
	t.Helper()
	var history struct {
		Steps []slowStep `json:"steps"`
	}
	if err := json.Unmarshal([]byte(n.Run("crilens", "history", "-o", "json")), &history); err != nil {
		t.Fatal(err)
	}
	for _, s := range history.Steps {
		s.Cause.Code = cmp.Or(s.Cause.Code, "unknown")
		l.addReport(inHistory, s.Since, s.Since.Add(time.Duration(s.Seconds*float64(time.Second))), s.PodReport)
	}
}

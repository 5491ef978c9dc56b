// Package events reports to the log and to Kubernetes: events on pods and on the node, and the conditions of both.
//
// It creates and patches events itself, under derived names. client-go's recorder would make a new event for each new
// message, stop at 25 for an object, and let one failing write hold up the rest.
package events

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/text/safetext"
)

// maxInstance is the API server's limit for an event's reportingInstance. A node's name may be longer.
const maxInstance = 128

func logTo(n decide.Notification, log *slog.Logger) {
	level, attrs := slog.LevelInfo, []slog.Attr{slog.String("reason", string(n.Reason))}
	if n.Reason.Warning() {
		level = slog.LevelWarn
	}
	if n.Pod.UID != "" {
		attrs = append(attrs, slog.String("pod", n.Pod.String()), slog.String("uid", n.Pod.UID))
	}
	if n.Step != "" {
		attrs = append(attrs, slog.String("step", string(n.Step)))
	}
	if n.Cause != "" {
		attrs = append(attrs, slog.String("cause", string(n.Cause)))
	}
	log.LogAttrs(context.Background(), level, safetext.Line(n.ForNode, 2*safetext.MaxMessage), attrs...)
}

// Delivery is a notification on its way to one object. The checkpoint has those that are yet to be written.
type Delivery struct {
	decide.Notification
	ToNode bool
	At     time.Time
	// First is the time of the earliest version that this one replaced before it was written, if any.
	First time.Time
}

// id is the same for all deliveries that are one event, also from a later observer.
func (d Delivery) id() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%t %q", d.ToNode, []string{string(d.Reason), d.Pod.UID, string(d.Step), d.Container, d.Topic}))
	return fmt.Sprintf("%x", sum[:8])
}

func (d Delivery) event(node string, setsPodStuck bool) *corev1.Event {
	// kubectl describe finds a static pod's events by the hash of its manifest, and a node's by its name as UID.
	e := &corev1.Event{
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: d.Pod.Namespace, Name: d.Pod.Name, UID: types.UID(d.Pod.UID)},
		Reason:         string(d.Reason), Type: corev1.EventTypeNormal, Message: d.ForPod,
		Source:              corev1.EventSource{Component: kube.Component, Host: node},
		ReportingController: kube.Component, ReportingInstance: safetext.Line(node, maxInstance),
		FirstTimestamp: metav1.NewTime(cmp.Or(d.First, d.At)), LastTimestamp: metav1.NewTime(d.At), Count: max(d.Count, 1),
	}
	if d.ToNode {
		e.InvolvedObject, e.Message = corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node, UID: types.UID(node)}, d.ForNode
		// Without these two, the API server takes a Node's event only in the namespace default, which tenants often may read.
		e.EventTime, e.Action = metav1.NewMicroTime(e.FirstTimestamp.Time), "Inspect"
		if d.Pod.UID != "" {
			e.Message = "pod " + d.Pod.String() + ": " + e.Message
		}
	}
	if d.Reason.Warning() {
		e.Type = corev1.EventTypeWarning
	}
	if !d.Overrun.Since.IsZero() {
		e.Annotations = d.warning(setsPodStuck && d.Reason.OverBudget()).Annotations(e.Type)
	}
	const room = 200 // for the object's name, in that of the event
	name := e.InvolvedObject.Name
	e.Name = strings.TrimRight(name[:min(len(name), room)], ".-") + "." + kube.Component + "-" + d.id()
	e.Namespace, e.Message = cmp.Or(e.InvolvedObject.Namespace, metav1.NamespaceSystem), safetext.Message(e.Message)
	return e
}

// warning keeps the evidence and the operator's advice out of a pod's event, as its message does.
func (d Delivery) warning(setsPodStuck bool) kube.Warning {
	o := d.Overrun
	w := kube.Warning{
		Step: string(d.Step), Container: o.Container, Since: o.Since.UTC(), StartUnknown: o.StartUnknown, Attempts: o.Attempts,
		BudgetSeconds: o.Budget.Seconds(), Code: string(d.Cause), Summary: o.Summary, Advice: o.Advice, SetsPodStuck: setsPodStuck, Progress: o.Progress,
	}
	if d.ToNode {
		w.PodUID, w.Advice, w.Evidence = d.Pod.UID, o.OperatorAdvice, o.Evidence
	}
	if strings.HasSuffix(w.Advice, o.Command) {
		w.Command = o.Command
	}
	return w
}

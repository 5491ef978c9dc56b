// Package timeline works out what each pod on the node is doing. It does no I/O and reads no clock.
//
// It joins three sources, any of which may be missing: the kubelet's calls, the API server's pods and the runtime's
// lists. A pod goes through phases (a start, restarts, a termination), and each phase is a run of steps without holes:
// the calls, and the waits between them. A clock measures a step against its budget, across failed attempts.
package timeline

import (
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// maxGone is how many pods are remembered after they have left the node.
	maxGone = 256
	// maxPods is far above any node's capacity. Calls for further pods count as calls about the node.
	maxPods = 20_000
)

// Listener is told of what ends. It must not call back into the timeline.
type Listener interface {
	StepEnded(*Step)
	PhaseEnded(*Phase)
	// PodStarted says that a pod whose start was seen is Ready for the first time, or has succeeded before it was.
	PodStarted(p *Pod, at time.Time)
	// ClockStopped says that the step is over for good, with the outcome of its latest attempt. If at is zero, its end
	// was not seen: it may go on under another clock with the same ID.
	ClockStopped(c *Clock, at time.Time)
	// PodForgotten says that the timeline no longer holds the pod.
	PodForgotten(*Pod)
	// PodDropped says that there was no room for one more pod.
	PodDropped()
}

// Timeline holds the timelines of all pods. It is not safe for concurrent use.
type Timeline struct {
	// Booted is when the node last booted.
	Booted time.Time
	// PullLimit is the kubelet's. A pull has waited in its queue only if it takes the last place.
	PullLimit evidence.PullLimit

	config   *config.Config
	listener Listener

	pods  map[string]*Pod // by UID
	node  *Pod            // holds the calls about no pod, or about one that is not known yet
	gone  []*Pod          // oldest first
	ids   map[string]identity
	calls map[step.CallKey]*Step

	sources     Sources
	hidden      []step.Name // the steps that may go on with no call to show them
	epoch       epoch
	lastSources Sources   // the sources at the last Advance
	listed      bool      // the runtime has been listed at least once
	complete    time.Time // when all of the API server's pods were last taken in
	replaying   bool      // the change being applied is one that an earlier observer has reported
	// inherited has the waits that another observer saved at inheritedAt, until they are seen to go on.
	inherited   map[WaitKey]SavedWait
	inheritedAt time.Time
	// savedCalls are the calls that it saved, and replay their changes until the first read.
	savedCalls map[step.CallKey]bool
	replay     []step.Change
	// continued has the IDs of the steps that calls were attempts of, until those calls are put on a new clock.
	continued map[step.CallKey]step.ID

	pullEnded time.Time // the end of the latest pull
}

// Sources says which sources are available and current.
type Sources struct {
	// Calls is set when the kubelet's calls come through a relay. Without them, steps are inferred.
	Calls bool
	// API is set when all of the node's pods have been read and the API server still answers.
	API bool
}

// identity is what a sandbox or container ID stands for.
type identity struct {
	pod       *Pod
	container string
	sandboxID string
	attempt   uint32
}

// New returns an empty timeline.
func New(cfg *config.Config, listener Listener) *Timeline {
	t := &Timeline{
		config: cfg, listener: listener,
		pods: map[string]*Pod{}, ids: map[string]identity{}, calls: map[step.CallKey]*Step{}, continued: map[step.CallKey]step.ID{},
	}
	t.node = t.newPod(evidence.PodRef{})
	t.SetSources(Sources{})
	return t
}

// SetSources says which sources are available from now on. It is the one place that decides whether steps are seen
// or inferred: all other code asks only whether a certain step may be hidden.
func (t *Timeline) SetSources(sources Sources) {
	switch t.sources = sources; {
	case sources.Calls:
		t.hidden = nil
	case t.hidden == nil:
		t.hidden = step.With(step.Lifecycle)
		t.epoch++
	}
}

func (t *Timeline) hides(name step.Name) bool { return slices.Contains(t.hidden, name) }

// Advance brings up to date all that depends on the time or on what can be seen.
func (t *Timeline) Advance(now time.Time) {
	changed := t.sources != t.lastSources
	t.lastSources = t.sources
	for _, p := range t.pods {
		if changed || p.wait != nil || len(p.clocks) > 0 {
			t.expireClocks(p, now)
			t.reconcile(p, now)
		}
	}
	if now.Sub(t.inheritedAt) > InheritFor {
		t.inherited, t.savedCalls = nil, nil
		clear(t.continued)
	}
	for len(t.gone) > maxGone {
		t.forget(t.gone[0], now)
	}
}

// Missed notes that calls went unseen. A step that was being retried may have succeeded among them, so it goes on only
// if another attempt comes before the pod has moved.
func (t *Timeline) Missed() {
	t.epoch++
	for c := range t.Clocks() {
		c.missed = c.missed || !c.IsWait() && len(c.Open) == 0
	}
}

// Pods yields all pods, also the recently gone, in no order.
func (t *Timeline) Pods() iter.Seq[*Pod] { return maps.Values(t.pods) }

// Pod returns the pod with that UID; nil if there is none.
func (t *Timeline) Pod(uid string) *Pod { return t.pods[uid] }

// Clocks yields all running clocks, in no order.
func (t *Timeline) Clocks() iter.Seq[*Clock] {
	return func(yield func(*Clock) bool) {
		for _, c := range t.node.clocks {
			if !yield(c) {
				return
			}
		}
		for _, p := range t.pods {
			for _, c := range p.clocks {
				if !yield(c) {
					return
				}
			}
		}
	}
}

// Calls yields the calls in flight, in no order.
func (t *Timeline) Calls() iter.Seq[*Step] { return maps.Values(t.calls) }

// Pulls lists the PullImage calls in flight, oldest first.
func (t *Timeline) Pulls() (pulls []evidence.PullCall) {
	for s := range t.Calls() {
		if s.Name == step.PullImage {
			pulls = append(pulls, evidence.PullCall{Pod: s.Pod.Ref, Image: s.Image, Since: s.Start})
		}
	}
	slices.SortFunc(pulls, func(a, b evidence.PullCall) int { return a.Since.Compare(b.Since) })
	return pulls
}

// pod finds or makes a pod. It returns the node when there is no UID, or no room.
func (t *Timeline) pod(ref evidence.PodRef) *Pod {
	switch p := t.pods[ref.UID]; {
	case p != nil:
		return p
	case ref.UID == "":
		return t.node
	case len(t.pods) >= maxPods:
		t.listener.PodDropped()
		return t.node
	}
	p := t.newPod(ref)
	t.pods[ref.UID] = p
	return p
}

func (t *Timeline) newPod(ref evidence.PodRef) *Pod {
	return &Pod{Ref: ref, config: t.config, containers: map[string]*container{}}
}

func (t *Timeline) addID(id string, who identity) {
	if _, known := t.ids[id]; !known && id != "" {
		t.ids[id] = who
		who.pod.ids = append(who.pod.ids, id)
	}
}

func (t *Timeline) removeIDs(p *Pod, obsolete func(id string) bool) {
	p.ids = slices.DeleteFunc(p.ids, func(id string) bool {
		if !obsolete(id) {
			return false
		}
		delete(t.ids, id)
		return true
	})
}

// setGone adds a pod to t.gone, or takes it out when it is back on the node.
func (t *Timeline) setGone(p *Pod, gone bool) {
	switch {
	case gone == p.gone:
	case gone:
		t.gone = append(t.gone, p)
	default:
		t.gone = slices.DeleteFunc(t.gone, func(q *Pod) bool { return q == p })
	}
	p.gone = gone
}

func (t *Timeline) forget(p *Pod, now time.Time) {
	t.setGone(p, false)
	for _, c := range slices.Clone(p.clocks) {
		if len(c.Open) > 0 {
			return // a call hangs for it, so it counts as gone again only once that ends
		}
		t.stopClock(c, now)
	}
	t.removeIDs(p, func(string) bool { return true })
	delete(t.pods, p.Ref.UID)
	t.listener.PodForgotten(p)
}

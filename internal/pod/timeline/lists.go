package timeline

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// orphanAge is how old a sandbox must be before its absence from the API means more than a late watch.
const orphanAge = 10 * time.Second

// learnIDs ties the runtime's sandboxes and containers to their pods, and with them the calls that carry only an ID.
func (t *Timeline) learnIDs(pods map[string]*evidence.RuntimePod) {
	for _, listed := range pods {
		p := t.pod(listed.Pod)
		if p == t.node {
			continue
		}
		for _, s := range listed.Sandboxes {
			t.addID(s.ID, identity{pod: p, sandboxID: s.ID})
		}
		for _, c := range listed.Containers {
			t.addID(c.ID, identity{pod: p, container: c.Name, sandboxID: c.SandboxID, attempt: c.Attempt})
		}
	}
	for _, c := range slices.Clone(t.node.clocks) {
		for _, s := range slices.Clone(c.Open) {
			if t.ids[s.ContainerID].pod != nil || t.ids[s.SandboxID].pod != nil {
				t.reclassify(s)
			}
		}
	}
}

// SetLists corrects the timeline from what the runtime held when it was asked. A pod whose calls have changed
// something since then is left as it is.
//
// It returns the pods that the API server seems to have removed unseen. Its list may have been stale, so only a live
// read, passed to ConfirmRemoved, makes them count as deleted.
func (t *Timeline) SetLists(pods map[string]*evidence.RuntimePod, asked, at time.Time) (unlisted []evidence.PodRef) {
	t.learnIDs(pods)
	t.listed = true
	sameNode := t.sameNode(pods)
	for uid, p := range t.pods {
		listed := pods[uid]
		if p.last != nil && p.last.End.After(asked) {
			continue
		}
		// The runtime may finish a removal that its caller gave up, and then no retry comes.
		t.stopIdleClocks(p, at, func(c *Clock) bool { return c.Step.Is(step.Removes) && !stillListed(listed, c.Last) })
		if listed == nil && p.gone {
			continue
		}
		if listed == nil {
			// With no sandbox to say where the pod is from, its UID does: a static pod's is a hash, not a UUID.
			listed = &evidence.RuntimePod{FromAPI: strings.Contains(uid, "-")}
		}
		t.applyListed(p, listed)
		if sameNode && t.unlisted(p, listed, asked) && asked.Sub(p.absenceChecked) > orphanAge {
			p.absenceChecked, unlisted = asked, append(unlisted, p.Ref)
		}
		t.reconcile(p, at)
	}
	return unlisted
}

// ConfirmRemoved notes that a live read of the API server did not find the pod.
func (t *Timeline) ConfirmRemoved(uid string, at time.Time) {
	if p := t.pods[uid]; p != nil && p.API == nil && !p.deleting() {
		p.Deleted, p.removed = at, true
		t.reconcile(p, at)
	}
}

// stillListed reports whether the runtime still has what the step was to remove.
func stillListed(listed *evidence.RuntimePod, removal *Step) bool {
	switch {
	case listed == nil:
		return false
	case removal.Name == step.RemoveContainer:
		return slices.ContainsFunc(listed.Containers, func(c evidence.Container) bool { return c.ID == removal.ContainerID })
	}
	return slices.ContainsFunc(listed.Sandboxes, func(s evidence.Sandbox) bool { return s.ID == removal.SandboxID })
}

func (t *Timeline) applyListed(p *Pod, listed *evidence.RuntimePod) {
	present := map[string]bool{}
	p.sandbox.ready = false
	for _, s := range listed.Sandboxes {
		present[s.ID] = true
		if s.Ready || !p.sandbox.ready {
			p.sandbox.id, p.sandbox.ready = s.ID, s.Ready
			p.setMatchFields(s.Handler, listed.Labels)
		}
		p.lastProgress = later(p.lastProgress, s.Created)
	}

	latest := map[string]*container{}
	for _, c := range listed.Containers {
		present[c.ID] = true
		known := p.containers[c.Name]
		if known == nil || known.id != c.ID {
			known = &container{pod: p, name: c.Name, id: c.ID, attempt: c.Attempt}
		}
		known.sandboxID, known.created = c.SandboxID, cmp.Or(known.created, c.Created)
		known.saw(c.State)
		if !t.hides(step.RemoveContainer) {
			known.existedIn = t.epoch
		}
		latest[c.Name], p.lastProgress = known, later(p.lastProgress, c.Created)
	}
	for name, c := range p.containers {
		removing := slices.ContainsFunc(p.calls, func(s *Step) bool { return s.Name.Is(step.Removes) })
		if latest[name] == nil && c.existedIn == t.epoch && !removing && !slices.Contains(p.vanished, name) {
			p.vanished = append(p.vanished, name)
		}
	}
	p.containers = latest
	t.removeIDs(p, func(id string) bool { return !present[id] })
}

// unlisted reports whether a pod is missing from the API server's list. The list must be newer than the
// pod's sandbox or first call: a later pod may not have come through the watch yet.
func (t *Timeline) unlisted(p *Pod, listed *evidence.RuntimePod, asked time.Time) bool {
	if p.API != nil || p.deleting() || !listed.FromAPI {
		return false
	}
	made := p.Born()
	if len(listed.Sandboxes) > 0 {
		made = listed.Sandboxes[0].Created
	}
	return t.sources.API && made.Before(t.complete) && asked.Sub(made) > orphanAge
}

// sameNode is false when the API has running pods and the runtime has none of them, as under another node's name.
func (t *Timeline) sameNode(pods map[string]*evidence.RuntimePod) bool {
	strangers := false
	for uid, p := range t.pods {
		if p.API != nil && pods[uid] != nil {
			return true
		}
		strangers = strangers || p.API != nil && !p.removed && p.API.Status.Phase == corev1.PodRunning
	}
	return !strangers
}

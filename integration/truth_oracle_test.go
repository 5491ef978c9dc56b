package integration

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// playedPod is a drawn pod, and when things happened to it. A time is zero for what did not.
type playedPod struct {
	drawnPod
	pod *corev1.Pod
	// running and struck are when the test saw it, so a little late. The others are just before the test did it.
	created, running, deleted, struck, lifted time.Time
}

// truthVerdict ranks what was said of a pod. A pod gets the highest of its claims.
type truthVerdict int

const (
	// saidUnknown is also the verdict for saying nothing.
	saidUnknown truthVerdict = iota
	// saidPassing is a true word on a healthy step, such as draining.
	saidPassing
	// saidOverload is true whenever the machine has more work than processors.
	saidOverload
	saidShallower
	saidCause
	saidWrong
)

// trueCause is a cause that holds for a time. An empty container stands for any, and a zero until for no end.
type trueCause struct {
	code, container string
	from, until     time.Time
	verdict         truthVerdict
}

// staleAfter is how long a cause may be shown once the pod has moved on: a sampled one clears after 3 s.
const staleAfter = 8 * time.Second

// judge says what a claim is worth.
func (p *playedPod) judge(c claim) truthVerdict {
	switch {
	case c.warns && p.fault == nil:
		return saidWrong
	case c.code == "unknown":
		return saidUnknown
	case c.overloaded && c.tellsOfOverload():
		return saidOverload
	}
	container := c.blames(p.containers)
	for _, truth := range slices.Concat(p.causesOfFault(), p.causesOfStart(), p.causesOfStop()) {
		if truth.code == c.code && (truth.container == "" || container == "" || truth.container == container) &&
			!c.until.Before(truth.from) && (truth.until.IsZero() || !c.from.After(truth.until)) &&
			(truth.verdict != saidPassing || !c.warns) {
			return truth.verdict
		}
	}
	return saidWrong
}

// tellsOfOverload includes the wait for the kubelet's relist, which takes several seconds on a saturated machine.
func (c claim) tellsOfOverload() bool {
	return c.code == "cpu-starved" || c.code == "disk-saturated" || c.code == "kubelet-blocked" && strings.Contains(c.summary, "(PLEG)")
}

func (p *playedPod) causesOfFault() []trueCause {
	if p.fault == nil || p.fault.inDeletion && p.deleted.IsZero() {
		return nil
	}
	from := p.created
	if p.fault.inDeletion {
		from = p.deleted
	}
	causes := []trueCause{{code: p.fault.cause, container: p.target.name, from: from, verdict: saidCause}}
	also := func(code, container string, until time.Time, verdict truthVerdict) {
		causes = append(causes, trueCause{code, container, from, until, verdict})
	}
	for _, code := range p.fault.shallower {
		also(code, p.target.name, time.Time{}, saidShallower)
	}
	switch p.fault.cause {
	case "pull-stalled":
		also("pull-slow", p.target.name, p.struck.Add(stallNamedAfter), saidShallower)
	case "pull-failed":
		also("pull-slow", p.target.name, time.Time{}, saidPassing) // during a retry
	case "hook-failed":
		also(p.target.stopCause(), p.target.name, time.Time{}, saidPassing) // the kubelet stops the container
	case "container-failed":
		for _, c := range p.containers[:slices.Index(p.containers, p.target)] {
			if c.role == sidecarRole { // the kubelet stops the pod, and with it the sidecars that have started
				also(c.stopCause(), c.name, time.Time{}, saidPassing)
			}
		}
	case "crash-loop":
		if p.target.postStart.isExec() { // the hook dies with the container, which the kubelet then stops
			also("step-failed", p.target.name, time.Time{}, saidShallower)
		}
	case "shim-unresponsive":
		for _, c := range p.containers {
			if c.preStop.isExec() { // the shim would have to run it
				also("hook-hung", c.name, time.Time{}, saidShallower)
			}
		}
	}
	return causes
}

// causesOfStart are those of the healthy steps that the pod's start gets to.
func (p *playedPod) causesOfStart() (causes []trueCause) {
	blocked := p.fault != nil && !p.fault.inDeletion
	if blocked && p.target.name == "" {
		return nil
	}
	until := p.running.Add(staleAfter)
	if blocked {
		until = p.struck.Add(staleAfter)
	}
	for _, c := range p.containers {
		isTarget := blocked && c == p.target
		if isTarget && p.fault.passable {
			until = time.Time{}
		}
		if c.pulled || isTarget && p.fault.cause == "mount-blocked" {
			causes = append(causes, trueCause{"pull-slow", c.name, p.created, until, saidPassing})
		}
		if c.role == initRole && (!isTarget || p.fault.cause == "crash-loop" || p.fault.cause == "container-failed") {
			causes = append(causes, trueCause{"init-running", c.name, p.created, until, saidPassing})
		}
		if isTarget && (!p.fault.passable || c.role == initRole) {
			break
		}
	}
	return causes
}

// causesOfStop are those of the containers that get SIGTERM when the pod is deleted. A container gets it after its
// preStop hook, and a sidecar only once the others have exited or the grace period is over.
func (p *playedPod) causesOfStop() (causes []trueCause) {
	if p.deleted.IsZero() || p.fault != nil && p.fault.cause == "shim-unresponsive" {
		return nil
	}
	var until time.Time
	if p.fault != nil && p.target.name == "" { // it strikes when all containers have exited
		until = p.struck.Add(staleAfter)
	}
	// The kubelet counts the grace period in whole seconds.
	graceEnds := p.deleted.Add(p.grace() - 2*time.Second)
	othersExited := p.deleted
	for _, c := range slices.Backward(p.containers) {
		if c.role == initRole {
			continue
		}
		signalled := p.deleted.Add(c.preStop.takes())
		if c.role == sidecarRole && othersExited.After(signalled) {
			signalled = othersExited
		}
		exited := signalled
		switch {
		case c == p.target:
			othersExited = graceEnds
			continue
		case c.sigterm == ignoresSigterm:
			// That it will use up its grace period is true before the signal.
			signalled, exited = p.deleted, graceEnds
		case c.sigterm == drainsOnSigterm:
			exited = signalled.Add(drainSeconds * time.Second)
		}
		if exited.After(othersExited) {
			othersExited = exited
		}
		causes = append(causes, trueCause{c.stopCause(), c.name, signalled, until, saidPassing})
	}
	return causes
}

// stopCause is true of the container from SIGTERM until its exit. One that exits at once has a handler too.
func (c drawnContainer) stopCause() string {
	if c.sigterm == ignoresSigterm {
		return "sigterm-ignored"
	}
	return "draining"
}

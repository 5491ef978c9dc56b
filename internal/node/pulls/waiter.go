package pulls

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

type waiterKind int

const (
	inCall      waiterKind = iota // a PullImage call is in flight
	maybeInCall                   // the pod's next step is a pull, and calls cannot be seen
	beforeCall                    // the pod's next step is a pull, and there is no call
	inSandbox                     // RunPodSandbox may be pulling the pause image
)

// A waiter is a pod that may be waiting for an image.
type waiter struct {
	kind  waiterKind
	pod   evidence.PodRef
	image string
	// needs are the images that the kubelet may be about to pull, for a waiter with no call. pickImage sets image
	// from them, and sets ambiguous if it may as well be another.
	needs     []need
	ambiguous bool
	// since is the earliest moment at which its pull can have begun.
	since time.Time
	// lacking is set when the node does not have the image.
	lacking bool
	// retry is set when an earlier pull failed, and mayBackOff if calls cannot be seen either. Then only a transfer of
	// its image shows that the pod is not in ImagePullBackOff.
	retry, mayBackOff bool
	// shared is set for a sandbox whose call was not seen, so that any pull of the pause image may be its own.
	shared bool
	// subjects are the indexes of the inspected steps that get the answer. A call that merely holds up others has none.
	subjects []int

	source   source
	transfer *transfer
	guessed  bool
	// seenPulling is set if the runtime was seen to pull the image, and contested is a transfer that may be this
	// waiter's or another's.
	seenPulling bool
	contested   *transfer
	found       evidence.Pull
}

// findWaiters returns the waiters of subjects and of the node's other calls, oldest first; none if no subject has any.
func findWaiters(node *evidence.Node, subjects []evidence.Snapshot) []*waiter {
	var waiters []*waiter
	calls := map[evidence.PodRef][]*waiter{}
	for _, call := range node.Pulls {
		w := &waiter{kind: inCall, pod: call.Pod, image: call.Image, since: call.Since}
		waiters, calls[call.Pod] = append(waiters, w), append(calls[call.Pod], w)
	}
	concerned := false
	for i, s := range subjects {
		w := waiterOf(node, s.Subject)
		if w == nil {
			continue
		}
		concerned = true
		// A pod whose call is in flight waits for that call, whatever its step is called: the kubelet pulls a pod's
		// images one by one.
		own := calls[s.Pod]
		if at := slices.IndexFunc(own, func(c *waiter) bool { return c.image == w.image || len(w.needs) > 0 }); at >= 0 {
			w = own[at]
		} else {
			waiters = append(waiters, w)
		}
		w.subjects = append(w.subjects, i)
	}
	if !concerned {
		return nil
	}
	slices.SortStableFunc(waiters, func(a, b *waiter) int { return a.since.Compare(b.since) })
	return waiters
}

func waiterOf(node *evidence.Node, s evidence.Subject) *waiter {
	w := &waiter{pod: s.Pod, image: s.Image, since: s.Call}
	if !s.Call.IsZero() {
		switch s.Step {
		case step.PullImage:
			return w
		case step.RunPodSandbox:
			w.kind, w.image = inSandbox, ""
			return w
		}
	}
	if !slices.Contains([]step.Name{step.KubeletWait, step.PullQueue, step.PullImage, step.VolumeSetup, step.VolumeTeardown}, s.Step) {
		return nil
	}
	sandboxes := evidence.Snapshot{Subject: s, Node: node}.InRuntime().Sandboxes
	ready := slices.IndexFunc(sandboxes, func(sandbox evidence.Sandbox) bool { return sandbox.Ready })
	if ready < 0 {
		if !s.MayHide(step.RunPodSandbox) || s.API == nil || s.API.Status.Phase != corev1.PodPending {
			return nil
		}
		w.kind, w.image, w.since, w.shared = inSandbox, "", s.API.CreationTimestamp.Time, true
		return w
	}
	if w.needs = needsOf(s); len(w.needs) == 0 {
		return nil
	}
	w.kind, w.since = beforeCall, lastProgress(node, s, sandboxes[ready])
	if s.MayHide(step.PullImage) {
		w.kind = maybeInCall
	}
	switch s.WaitingReason() {
	case "", "ContainerCreating", "PodInitializing":
	case "ErrImagePull", "ImagePullBackOff", "RegistryUnavailable", "SignatureValidationFailed":
		// The kubelet leaves the last failure in the status for as long as the retry is queued or hangs.
		if w.kind == beforeCall && len(node.Pulls) == 0 && len(w.needs) == 1 && w.needs[0].image == s.Image {
			return nil // there is no pull to be queued behind, and no doubt about the image
		}
		w.retry, w.mayBackOff = true, w.kind == maybeInCall
	default:
		return nil
	}
	return w
}

// lastProgress is when the pod last made progress. The kubelet does one thing at a time for it, so its pull began later.
func lastProgress(node *evidence.Node, s evidence.Subject, sandbox evidence.Sandbox) time.Time {
	times := []time.Time{sandbox.Created}
	for _, c := range node.Runtime.Pods[s.Pod.UID].Containers {
		times = append(times, c.Created)
	}
	if s.API != nil {
		for _, init := range s.API.Status.InitContainerStatuses {
			if exit := init.State.Terminated; exit != nil && exit.ExitCode == 0 {
				times = append(times, exit.FinishedAt.Time)
			}
		}
	}
	return slices.MaxFunc(times, time.Time.Compare)
}

// certainImage is empty if the pod may be waiting for another of its images.
func (w *waiter) certainImage() string {
	if w.ambiguous {
		return ""
	}
	return w.image
}

// pull describes the waiter's transfer.
func (w *waiter) pull() evidence.Pull {
	if w.contested != nil {
		pull := w.contested.Pull
		pull.Guessed, pull.Contested = true, true
		return pull
	}
	pull := w.transfer.Pull
	pull.Pod, pull.Guessed, pull.Sandbox = w.pod, w.guessed, w.kind == inSandbox
	pull.Image = cmp.Or(w.certainImage(), pull.Image)
	if w.kind == inCall {
		pull.Since = w.since
	}
	return pull
}

func (w *waiter) unseenPull(why string) evidence.Pull {
	return evidence.Pull{
		ID:  fmt.Sprintf("pull/%s/%d", w.pod.UID, w.since.UnixNano()),
		Pod: w.pod, Image: w.certainImage(), Phase: evidence.PullUnseen, Since: w.since, Unseen: why,
	}
}

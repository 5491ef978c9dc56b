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

type wantKind int

const (
	inCall      wantKind = iota // a PullImage call is in flight
	maybeInCall                 // the pod's next step is a pull, and calls cannot be seen
	beforeCall                  // the pod's next step is a pull, and there is no call
	inSandbox                   // RunPodSandbox may be pulling the pause image
)

// A want is a reason to think that a pod waits for an image.
type want struct {
	kind  wantKind
	pod   evidence.PodRef
	image string
	// needs are the images that the kubelet may be about to pull, for a want with no call. settle picks image from them,
	// and sets ambiguous if it may as well be another.
	needs     []need
	ambiguous bool
	// since is the earliest moment at which its pull can have begun.
	since time.Time
	// lacking is set when the node does not have the image.
	lacking bool
	// retry is set when an earlier pull failed. It is doubtful if calls cannot be seen: then only a transfer of its
	// image shows that the pod is not backing off.
	retry, doubtful bool
	// shared is set for a sandbox whose call was not seen, so that any pull of the pause image may be its own.
	shared bool
	// subjects are the indexes of those that get the answer. A call that merely holds up others has none.
	subjects []int

	transfer *transfer
	guessed  bool
	// witnessed is set if the runtime was seen to pull the image, and contest is a transfer that may be this want's or another's.
	witnessed bool
	contest   *transfer
	found     evidence.Pull
}

// findWants returns the wants of subjects and of the node's other calls, oldest first; none if no subject has any.
func findWants(node *evidence.Node, subjects []evidence.Snapshot) []*want {
	var wants []*want
	calls := map[evidence.PodRef][]*want{}
	for _, call := range node.Pulls {
		w := &want{kind: inCall, pod: call.Pod, image: call.Image, since: call.Since}
		wants, calls[call.Pod] = append(wants, w), append(calls[call.Pod], w)
	}
	concerned := false
	for i, s := range subjects {
		w := wantOf(node, s.Subject)
		if w == nil {
			continue
		}
		concerned = true
		// A pod whose call is in flight waits for that call, whatever its step is called: the kubelet pulls a pod's
		// images one by one.
		own := calls[s.Pod]
		if at := slices.IndexFunc(own, func(c *want) bool { return c.image == w.image || len(w.needs) > 0 }); at >= 0 {
			w = own[at]
		} else {
			wants = append(wants, w)
		}
		w.subjects = append(w.subjects, i)
	}
	if !concerned {
		return nil
	}
	slices.SortStableFunc(wants, func(a, b *want) int { return a.since.Compare(b.since) })
	return wants
}

func wantOf(node *evidence.Node, s evidence.Subject) *want {
	w := &want{pod: s.Pod, image: s.Image, since: s.Call}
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
	w.kind, w.since = beforeCall, lastMoved(node, s, sandboxes[ready])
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
		w.retry, w.doubtful = true, w.kind == maybeInCall
	default:
		return nil
	}
	return w
}

// lastMoved is when the pod was last seen to get on. The kubelet does one thing at a time for it, so its pull began later.
func lastMoved(node *evidence.Node, s evidence.Subject, sandbox evidence.Sandbox) time.Time {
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
func (w *want) certainImage() string {
	if w.ambiguous {
		return ""
	}
	return w.image
}

// pull describes the want's transfer.
func (w *want) pull() evidence.Pull {
	if w.contest != nil {
		pull := w.contest.Pull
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

func (w *want) unseenPull(why string) evidence.Pull {
	return evidence.Pull{
		ID:  fmt.Sprintf("pull/%s/%d", w.pod.UID, w.since.UnixNano()),
		Pod: w.pod, Image: w.certainImage(), Phase: evidence.PullUnseen, Since: w.since, Unseen: why,
	}
}

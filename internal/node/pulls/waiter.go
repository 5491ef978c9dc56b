package pulls

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"time"

	"github.com/distribution/reference"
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
	// lacking is set when the node does not have the image, and inPuller when the kubelet is seen to wait for a pull, or its turn.
	lacking, inPuller bool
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
		concerned, w.inPuller = true, slices.ContainsFunc(s.Work, func(g evidence.Goroutine) bool { return !g.Holds && g.In("(*imageManager).pullImage") })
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

// A need is an image that the kubelet ensures before it creates a pod's next container.
type need struct {
	image string
	// always is set when the kubelet pulls the image even if the node has it, and lacking when the node has not.
	always, lacking bool
	// optional is set for a volume that the container does not mount. The kubelet waits for its pull, but goes on if
	// that fails.
	optional bool
}

// needsOf lists the images in the kubelet's order: those of all the pod's image volumes, and then the container's.
func needsOf(s evidence.Subject) []need {
	if s.Image == "" {
		return nil
	}
	container := evidence.SpecOf(s.API, s.Container)
	var needs []need
	add := func(image string, policy corev1.PullPolicy, optional bool) {
		if policy != corev1.PullNever {
			needs = append(needs, need{image: image, always: policy == corev1.PullAlways, optional: optional})
		}
	}
	// Between two attempts of a call that was seen, the image is known.
	if s.API != nil && (s.Step != step.PullImage || s.MayHide(step.PullImage)) {
		for _, v := range s.API.Spec.Volumes {
			if v.Image != nil {
				add(v.Image.Reference, v.Image.PullPolicy, !evidence.Uses(container, v.Name))
			}
		}
	}
	add(s.Image, container.ImagePullPolicy, false)
	return needs
}

// pickImage picks the need that the pod waits for, and reports whether it has any that takes a pull.
func (w *waiter) pickImage(transfers []*transfer) bool {
	unmet := slices.DeleteFunc(slices.Clone(w.needs), func(n need) bool { return !n.lacking && !n.always })
	if len(unmet) == 0 && w.inPuller {
		unmet = slices.Clone(w.needs) // it pulls again what was pulled with another pod's secret
	}
	if w.kind == maybeInCall && len(unmet) > 1 {
		// The kubelet does not get past an image that it lacks unless that pull fails, so a transfer of a later one
		// is another pod's.
		for _, n := range unmet {
			if n.underWay(w, transfers) {
				w.image, w.lacking = n.image, n.lacking
				return true
			}
			if n.lacking && !n.optional && !w.retry {
				break
			}
		}
	}
	if w.retry {
		unmet = slices.DeleteFunc(unmet, func(n need) bool { return n.optional })
	}
	if len(unmet) == 0 {
		return false
	}
	// Nothing shows whether an image that the node has was already pulled again.
	first := unmet[0]
	w.image, w.lacking = first.image, first.lacking
	w.ambiguous = !first.lacking && slices.ContainsFunc(unmet, func(n need) bool { return n.image != first.image })
	return true
}

// underWay reports whether a transfer that can be w's is known to be of the image's repository.
func (n need) underWay(w *waiter, transfers []*transfer) bool {
	source := sourceOf(n.image)
	return slices.ContainsFunc(transfers, func(t *transfer) bool {
		return len(t.repositories) > 0 && !t.Since.Before(w.since) && source.fits(t)
	})
}

// match gives each transfer to the waiter that it serves. Nothing in containerd names the pod or the tag, so it goes
// by what a transfer's manifest says of its repository, by when the transfer began and by the images that the runtime's
// goroutines are pulling, and marks the matches that are guesses.
func match(waiters []*waiter, transfers []*transfer, runtime []evidence.Goroutine) {
	if len(transfers) == 0 {
		return
	}
	pulling := slices.DeleteFunc(slices.Clone(runtime), func(g evidence.Goroutine) bool { return g.Image == "" })
	for _, w := range waiters {
		w.source, w.seenPulling = sourceOf(w.image), w.kind == inCall || slices.ContainsFunc(pulling, func(g evidence.Goroutine) bool { return g.Image == w.image })
	}
	candidates := func(t *transfer) []*waiter {
		var named, doubtful, sandboxes []*waiter
		for _, w := range waiters {
			switch {
			case w.transfer != nil && !w.guessed, w.kind == beforeCall, t.Since.Before(w.since):
			case w.kind == inSandbox:
				if w.lacking || slices.ContainsFunc(t.repositories, namedPause) {
					sandboxes = append(sandboxes, w)
				}
			case !w.source.fits(t), !w.seenPulling && len(pulling) >= len(transfers):
			case w.mayBackOff && !w.seenPulling:
				doubtful = append(doubtful, w)
			default:
				named = append(named, w)
			}
		}
		switch {
		case len(t.repositories) == 0:
			return append(named, sandboxes...)
		case len(named) > 0:
			return named
		case len(doubtful) > 0:
			return doubtful
		}
		return sandboxes
	}

	// First all that can be proven; each proof may leave a single candidate for another transfer.
	for again := true; again; {
		again = false
		for _, t := range transfers {
			if t.owner != nil {
				continue
			}
			fitting := candidates(t)
			// A transfer that names no repository yet must not take a waiter from one that does.
			if len(fitting) == 1 && (len(t.repositories) > 0 || !fitsAnother(fitting[0], t, transfers)) {
				t.owner, fitting[0].transfer, again = fitting[0], t, true
			}
		}
	}
	for _, named := range []bool{true, false} {
		for _, t := range transfers {
			if t.owner != nil || len(t.repositories) > 0 != named {
				continue
			}
			fitting := candidates(t)
			if at := slices.IndexFunc(fitting, func(w *waiter) bool { return w.transfer == nil }); at >= 0 {
				w := fitting[at]
				t.owner, w.transfer = w, t
				// Pulls of one image need the same layers, so it does not matter which is whose.
				w.guessed = slices.ContainsFunc(fitting, func(other *waiter) bool { return other.image != w.image })
			}
		}
	}
	// A waiter that is left over may be the true owner, and the one that got the transfer only queued.
	for _, t := range transfers {
		if t.owner == nil || !t.owner.guessed || t.owner.seenPulling {
			continue
		}
		for _, rival := range candidates(t) {
			if rival.transfer == nil && rival.kind == maybeInCall {
				t.owner.contested, rival.contested = t, t
			}
		}
	}
}

// fitsAnother reports whether a transfer other than t, and of a known repository, fits w.
func fitsAnother(w *waiter, t *transfer, transfers []*transfer) bool {
	return slices.ContainsFunc(transfers, func(other *transfer) bool {
		return other != t && other.owner == nil && len(other.repositories) > 0 && !other.Since.Before(w.since) && w.source.fits(other)
	})
}

// source is what containerd records of an image's name: its repository without the port, and any digest.
type source struct{ repository, digest string }

func sourceOf(image string) source {
	named, err := reference.ParseDockerRef(image)
	if err != nil {
		return source{}
	}
	host := url.URL{Host: reference.Domain(named)}
	s := source{repository: host.Hostname() + "/" + reference.Path(named)}
	if digested, ok := named.(reference.Digested); ok {
		s.digest = digested.Digest().String()
	}
	return s
}

func (s source) fits(t *transfer) bool {
	if len(t.repositories) == 0 {
		return s.repository != ""
	}
	return slices.Contains(t.repositories, s.repository) && (s.digest == "" || slices.Contains(t.blobs, s.digest))
}

// sharedPause returns the sandbox image's pull if another pod was given it. Without the calls there is no telling which
// of the pods that have no sandbox began it, and all of them need it.
func sharedPause(w *waiter, transfers []*transfer) evidence.Pull {
	for _, t := range transfers {
		if t.owner != nil && t.owner.kind == inSandbox && !t.Since.Before(w.since) {
			pull := t.owner.pull()
			pull.Pod = w.pod
			return pull
		}
	}
	return evidence.Pull{}
}

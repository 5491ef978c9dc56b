package pulls

import (
	"net/url"
	"slices"

	"github.com/distribution/reference"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// match gives each transfer to the waiter that it serves. Nothing in containerd names the pod or the tag, so it goes
// by what a transfer's manifest says of its repository, by when the transfer began and by the images that the runtime's
// goroutines are pulling, and marks the matches that are guesses.
func match(waiters []*waiter, transfers []*transfer, pulling []string) {
	if len(transfers) == 0 {
		return
	}
	for _, w := range waiters {
		w.source, w.seenPulling = sourceOf(w.image), w.kind == inCall || slices.Contains(pulling, w.image)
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

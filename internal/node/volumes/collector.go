// Package volumes reads the kubelet's directory to find out which volume a pod is waiting for.
//
// Any filesystem may be dead, and a call into it may never return. So an inspection can leave any read
// behind, and none is repeated while an earlier one is outstanding.
package volumes

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// patience is the longest that Gather waits for each of its rounds of reads. A later result serves the next call.
	patience = 300 * time.Millisecond
	// staleAfter is how long a survey stands in for a later one that has not ended.
	staleAfter = 15 * time.Second
	// forgetAfter is how long a volume that nobody asks about is remembered.
	forgetAfter = 2 * time.Minute
	// maxReads bounds the threads that dead filesystems can hold.
	maxReads = 32
)

// Collector inspects volumes. Only BlockedSince is safe for concurrent use.
type Collector struct {
	// closed ends the reads that are still able to end.
	closed context.Context
	// The survey is in no pool, so that dead volumes do not keep it from running.
	volumePool *try.Pool

	survey try.One[*survey]
	walks  map[string]*walk
}

// New returns a Collector whose reads end with ctx, but for those on a dead filesystem.
func New(ctx context.Context) *Collector {
	return &Collector{closed: ctx, volumePool: try.NewPool(maxReads), walks: map[string]*walk{}}
}

// BlockedSince returns when the oldest outstanding read began; zero if there is none.
func (co *Collector) BlockedSince() time.Time { return try.Oldest(&co.survey, co.volumePool) }

// Gather finds each step's Volumes. It returns what it has when ctx ends.
func (co *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	kubelet, now := in.Node.Kubelet, in.Node.Now
	// A read that is outstanding is kept, or it would be repeated.
	defer maps.DeleteFunc(co.walks, func(_ string, w *walk) bool { return !w.Outstanding() && now.Sub(w.asked) > forgetAfter })
	stages := make([]stage, len(in.Steps))
	var uids []string
	for i, s := range in.Steps {
		if stages[i] = stageOf(in.Node, s.Subject); stages[i] != elsewhere {
			uids = append(uids, s.Pod.UID)
		}
	}
	if len(uids) == 0 || kubelet.PID == 0 || kubelet.RootDir == "" {
		return nil, nil
	}

	if co.survey.Start(nil, func() *survey { return takeSurvey(co.closed, view, kubelet, uids, now) }) {
		try.WaitAll(ctx, patience, &co.survey)
	}
	seen, _ := co.survey.Latest()
	if seen == nil || now.Sub(seen.at) > staleAfter {
		return nil, errors.New("the kubelet's directory or its mounts cannot be read")
	}

	var started []try.Waiter
	for i, s := range in.Steps {
		if pod := seen.pods[s.Pod.UID]; pod != nil && (stages[i] == settingUp || stages[i] == abandoning) {
			started = append(started, co.startWalks(seen, pod, s.Subject, now)...)
		}
	}
	try.WaitAll(ctx, patience, started...)
	if co.volumePool.Full() {
		err = errors.New("so many reads of volumes are blocked that no more are tried")
	}

	return func(to *evidence.Inspection) {
		for i, s := range in.Steps {
			if pod := seen.pods[s.Pod.UID]; pod != nil {
				to.Steps[i].Volumes = co.volumesOf(pod, s.Subject, stages[i], now)
			}
		}
	}, err
}

func (co *Collector) volumesOf(pod *podDir, s evidence.Subject, at stage, now time.Time) (found evidence.Volumes) {
	var silent []evidence.Volume
	if at == settingUp || at == abandoning {
		found.Began = pod.made
		found.Walks, silent = co.readWalks(pod, s, now)
	}
	if at == settingUp {
		found.Unready = slices.Concat(silent, unready(pod, s))
	}
	if at == tearingDown || at == abandoning {
		found.Unreleased, found.SomeRemoved = unreleased(pod, s), pod.emptyPlugin
	}
	return found
}

// stage is what the kubelet may be doing with a pod's volumes.
type stage int

const (
	elsewhere stage = iota
	settingUp
	tearingDown
	// abandoning is for a deleted pod that has no sandbox. If it never had one, a walk may still have to end.
	abandoning
)

func stageOf(node *evidence.Node, s evidence.Subject) stage {
	if !s.MayWaitForVolumes() || s.Pod.UID == "" || node.Runtime.Listed.IsZero() && s.Step == step.KubeletWait {
		return elsewhere
	}
	held := evidence.Snapshot{Subject: s, Node: node}.InRuntime()
	switch {
	case held.Alive():
		return elsewhere
	case s.Deleting && s.API != nil && len(held.Sandboxes) == 0:
		return abandoning
	case s.Deleting:
		return tearingDown
	case s.API != nil && !evidence.Finished(s.API):
		return settingUp
	default:
		return elsewhere
	}
}

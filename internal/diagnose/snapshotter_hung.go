package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

var snapshotterHung = Kind{Code: "snapshotter-hung", Traits: Hang, Prove: proveSnapshotterHung}

// Parts of the names of containerd's functions.
const (
	snapshotterClient = "/snapshots/proxy.(*proxySnapshotter)."
	snapshotRecords   = "/metadata.(*snapshotter)."
	databaseWrite     = "/metadata.(*DB).Update"
)

// preparesWithin is how long a pull may be preparing before that alone shows it to wait for its snapshotter.
const preparesWithin = 5 * time.Second

// proveSnapshotterHung explains a pod for which containerd waits for a proxy snapshotter.
func proveSnapshotterHung(s evidence.Snapshot) (Cause, bool) {
	work, name := inRuntimeCall(s)
	if cause, ok := awaitsSnapshotter(s, work, s.Pull, ""); ok {
		cause.Step, cause.Traits = name, HoldsCall
		return cause, true
	}
	p := s.Pull
	if cause, ok := pullAwaitsSnapshotter(s, p, imageTitle(p)); ok {
		pull := pullCause(p, "", "")
		cause.Evidence, cause.Step, cause.Since = append(cause.Evidence, pull.Evidence...), pull.Step, pull.Since
		return cause, true
	}

	// The kubelet's queue moves on when any of the pulls ahead ends.
	if p.Phase != evidence.PullInQueue || len(p.Ahead) == 0 || !awaitsPull(s) {
		return Cause{}, false
	}
	var cause Cause
	for _, ahead := range slices.Backward(p.Ahead) {
		var ok bool
		if cause, ok = pullAwaitsSnapshotter(s, ahead, "that pull"); !ok {
			return Cause{}, false
		}
	}
	cause.Summary = imageTitle(p) + " is queued behind another pull; " + cause.Summary
	cause.Evidence = append(cause.Evidence, Fact{Text: describePull(p.Ahead[0], s.Node)})
	cause.Step, cause.Traits = step.PullQueue, StallsNode
	return cause, true
}

// pullAwaitsSnapshotter explains a pull that waits for no download. containerd unpacks in goroutines that nothing ties
// to a pod, so the pull's phase has to agree with their stacks.
func pullAwaitsSnapshotter(s evidence.Snapshot, p evidence.Pull, what string) (Cause, bool) {
	preparing := p.Phase == evidence.PullPreparing && p.Idle >= hangsAfter
	if !preparing && p.Phase != evidence.PullUnpacking {
		return Cause{}, false
	}
	unpackers := slices.DeleteFunc(slices.Clone(s.Node.Stacks.Runtime), func(g evidence.Goroutine) bool {
		return !g.In("Unpacker).unpack", "unpacker).unpack") || preparing == (methodOf(g, snapshotRecords) == "Commit")
	})
	if cause, ok := awaitsSnapshotter(s, unpackers, p, what); ok {
		return cause, true
	}
	plugins := runtimePlugins(s, evidence.Snapshotter)
	i := slices.IndexFunc(plugins, func(plugin evidence.Plugin) bool { return usesSnapshotter(s, p, plugin) })
	if i < 0 || !preparing || p.Idle < preparesWithin || len(s.Node.Stacks.Runtime) > 0 {
		return Cause{}, false
	}
	cause := hungPlugin(s, plugins[i], nil, "Prepare", what)
	text := fmt.Sprintf("for %s the runtime has had the image's manifest and config, and has neither downloaded nor unpacked a layer; it asks the snapshotter first", safetext.Duration(p.Idle))
	cause.Evidence = slices.Insert(cause.Evidence, 0, Fact{Text: text})
	return cause, true
}

// awaitsSnapshotter explains goroutines of which one calls a snapshotter, or waits for a lock that such a call keeps.
func awaitsSnapshotter(s evidence.Snapshot, work []evidence.Goroutine, p evidence.Pull, what string) (Cause, bool) {
	plugins := runtimePlugins(s, evidence.Snapshotter)
	pluginOf := func(g evidence.Goroutine) evidence.Plugin {
		if plugin, ok := namedIn(g, snapshotterClient, plugins); ok {
			return plugin
		} else if plugin, ok := namedIn(g, snapshotRecords, plugins); ok {
			return plugin
		}
		return anyOf(evidence.Snapshotter, plugins)
	}
	calls := func(g evidence.Goroutine) bool { return snapshotterCall(g) != "" }
	if own := longestStill(work, func(g evidence.Goroutine) bool {
		return calls(g) && cmp.Or(p.Snapshotter, pluginOf(g).Name) == pluginOf(g).Name
	}); own != nil {
		return hungRuntimePlugin(s, pluginOf(*own), *own, snapshotterCall(*own), what), true
	}

	for _, waiter := range work {
		var lock string
		var keeps func(evidence.Goroutine) bool
		switch {
		case queuesIn(waiter, "bbolt.(*DB).beginRWTx", databaseWrite):
			lock = "the lock on containerd's database"
			keeps = func(g evidence.Goroutine) bool { return g.In(databaseWrite) && waiter.In(databaseWrite) }
		case queuesIn(waiter, snapshotRecords):
			// The garbage collector takes this lock alone, and all wait behind it while it waits for any other call.
			lock, keeps = "containerd's lock on the snapshotter", func(g evidence.Goroutine) bool {
				locked := g.In(snapshotRecords+"createSnapshot", snapshotRecords+"Commit", snapshotRecords+"Update", snapshotRecords+"garbageCollect")
				_, named := namedIn(waiter, snapshotRecords, []evidence.Plugin{pluginOf(g)})
				return locked && snapshotterCall(g) != "Cleanup" && (named || usesSnapshotter(s, p, pluginOf(g)))
			}
		default:
			continue
		}
		if holder := longestStill(s.Node.Stacks.Runtime, func(g evidence.Goroutine) bool { return calls(g) && keeps(g) }); holder != nil {
			return behindCall(s, pluginOf(*holder), waiter, *holder, snapshotterCall(*holder), lock), true
		}
	}
	return Cause{}, false
}

// snapshotterCall returns the call that the goroutine has made to a proxy snapshotter, or "".
func snapshotterCall(g evidence.Goroutine) string {
	if method := methodOf(g, snapshotterClient); method != "Walk" {
		return method
	}
	return "List"
}

// usesSnapshotter reports whether the pod's images are known to be unpacked by the plugin. A runtime class can choose
// another than the default.
func usesSnapshotter(s evidence.Snapshot, p evidence.Pull, plugin evidence.Plugin) bool {
	if p.Snapshotter != "" {
		return p.Snapshotter == plugin.Name
	}
	if held := s.Node.Runtime.Pods[cmp.Or(p.Pod.UID, s.Pod.UID)]; held != nil && len(held.Sandboxes) > 0 {
		return plugin.Default && held.Sandboxes[len(held.Sandboxes)-1].Handler == ""
	}
	return plugin.Default && s.API != nil && s.API.Spec.RuntimeClassName == nil
}

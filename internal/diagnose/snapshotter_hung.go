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

// preparesWithin is how long a pull may be preparing before that alone shows it to wait for its snapshotter.
const preparesWithin = 5 * time.Second

// proveSnapshotterHung explains a pod for which containerd waits for a proxy snapshotter.
func proveSnapshotterHung(s evidence.Snapshot) (Cause, bool) {
	if call, hangs := snapshotterCall(s, runtimeTrails(s)); hangs {
		cause := call.cause(s)
		cause.Step, cause.Traits = handledBy(call.trail.own[0]), cause.Traits|HoldsCall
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
	s.Pull = p
	unpackers := slices.DeleteFunc(slices.Clone(s.Node.Stacks.Runtime), func(g evidence.Goroutine) bool {
		return !g.In("Unpacker).unpack", "unpacker).unpack") || preparing == (methodOf(g, snapshotRecords) == "Commit")
	})
	if call, hangs := snapshotterCall(s, trails(s, unpackers, evidence.AsRuntime)); hangs {
		if len(call.trail.behind) == 0 {
			call.about = what
		}
		return call.cause(s), true
	}

	plugin, used := find(s.Node.Plugins, func(plugin evidence.Plugin) bool {
		return plugin.Kind == evidence.Snapshotter && usesSnapshotter(s, plugin)
	})
	if !used || !preparing || p.Idle < preparesWithin || len(s.Node.Stacks.Runtime) > 0 {
		return Cause{}, false
	}
	cause := pluginCall{plugin: plugin, method: "Prepare", about: what, since: p.Since}.cause(s)
	text := fmt.Sprintf("for %s the runtime has had the image's manifest and config, and has neither downloaded nor unpacked a layer; it asks the snapshotter first", safetext.Duration(p.Idle))
	cause.Evidence = slices.Insert(cause.Evidence, 0, Fact{Text: text})
	return cause, true
}

// snapshotterCall leaves out the pod's own call to another snapshotter than the one that has the layers of its pull.
func snapshotterCall(s evidence.Snapshot, trails []trail) (pluginCall, bool) {
	for i := range trails {
		call, hangs := findCall(s, evidence.Snapshotter, trails[i:i+1])
		if hangs && (len(call.trail.behind) > 0 || cmp.Or(s.Pull.Snapshotter, call.plugin.Name) == call.plugin.Name) {
			return call, true
		}
	}
	return pluginCall{}, false
}

// usesSnapshotter reports whether the pod's images are known to be unpacked by the plugin. A runtime class can choose
// another than the default.
func usesSnapshotter(s evidence.Snapshot, plugin evidence.Plugin) bool {
	if s.Pull.Snapshotter != "" {
		return s.Pull.Snapshotter == plugin.Name
	}
	if held := s.Node.Runtime.Pods[cmp.Or(s.Pull.Pod.UID, s.Pod.UID)]; held != nil && len(held.Sandboxes) > 0 {
		return plugin.Default && held.Sandboxes[len(held.Sandboxes)-1].Handler == ""
	}
	return plugin.Default && s.API != nil && s.API.Spec.RuntimeClassName == nil
}

package diagnose

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// Parts of the names of the runtime's functions.
const (
	snapshotRecords = "/metadata.(*snapshotter)."
	databaseWrite   = "/metadata.(*DB).Update"
	nriAdaptation   = "/nri/pkg/adaptation.(*Adaptation)."
)

// sharedWaits are the locks and loops for which a pod's goroutine waits without a pointer that leads to their holder.
var sharedWaits = []struct {
	name string
	loop bool
	// waits tells the goroutine that needs it, and holds the one that keeps it from that.
	waits func(s evidence.Snapshot, g evidence.Goroutine) bool
	holds func(s evidence.Snapshot, waiter, g evidence.Goroutine) bool
}{
	{"the node's one NRI lock", false, queuesIn(nriAdaptation, "/nri.(*local)."),
		func(_ evidence.Snapshot, _, g evidence.Goroutine) bool { return callTo(evidence.NRIPlugin, g) != "" }},
	{"the lock on containerd's database", false, queuesIn("bbolt.(*DB).beginRWTx", databaseWrite),
		func(_ evidence.Snapshot, waiter, g evidence.Goroutine) bool {
			return callTo(evidence.Snapshotter, g) != "" && g.In(databaseWrite) && waiter.In(databaseWrite)
		}},
	{"containerd's lock on the snapshotter", false, queuesIn(snapshotRecords), keepsSnapshotter},
	// Every sync waits for the next relist, so two looks can find two such waits. It is one only if the relist stands too.
	{"the kubelet's relist (PLEG)", true, func(_ evidence.Snapshot, g evidence.Goroutine) bool { return g.In(").GetNewerThan") }, runs("PLEG).Relist")},
	{"the volume manager's one populator", true, awaitsVolumeManager, runs("Populator).populatorLoop")},
	{"the volume manager's one reconciler", true, awaitsVolumeManager, runs("reconciler).reconcile")},
}

// withSharedWait leads the trail on to the holder of one of those, if that stands still.
func (t trail) withSharedWait(s evidence.Snapshot) trail {
	waiter, others := t.own.last(), s.Node.Stacks.Kubelet
	if waiter.Role == evidence.AsRuntime {
		others = s.Node.Stacks.Runtime
	}
	for _, shared := range sharedWaits {
		if !shared.waits(s, waiter) {
			continue
		}
		var holder evidence.Goroutine
		for _, g := range others {
			if g.Still > holder.Still && shared.holds(s, waiter, g) {
				holder = g
			}
		}
		if !moving(holder) {
			return trail{t.own, goroutines{holder}, shared.name, shared.loop}
		}
	}
	return t
}

// queuesIn tells a goroutine that waits for a lock which a function with one of these parts in its name wants.
func queuesIn(parts ...string) func(evidence.Snapshot, evidence.Goroutine) bool {
	return func(_ evidence.Snapshot, g evidence.Goroutine) bool {
		return g.In("sync.(*Mutex).Lock", "sync.(*Mutex).lockSlow", "sync.(*RWMutex).", "sync.runtime_Semacquire") &&
			functionOf(g).In(parts...)
	}
}

func runs(function string) func(evidence.Snapshot, evidence.Goroutine, evidence.Goroutine) bool {
	return func(_ evidence.Snapshot, _, g evidence.Goroutine) bool { return g.In(function) }
}

// keepsSnapshotter goes by the garbage collector: it takes this lock alone, and all wait behind it while it waits for any other call.
func keepsSnapshotter(s evidence.Snapshot, waiter, g evidence.Goroutine) bool {
	call := callTo(evidence.Snapshotter, g)
	if call == "" || call == "Cleanup" || !g.In(snapshotRecords+"createSnapshot", snapshotRecords+"Commit", snapshotRecords+"Update", snapshotRecords+"garbageCollect") {
		return false
	}
	plugin := calledBy(s, evidence.Snapshotter, g)
	wanted, _ := waiter.FrameIn(snapshotRecords)
	return slices.Contains(wanted.Names, plugin.Name) || usesSnapshotter(s, plugin)
}

// awaitsVolumeManager tells the worker of a pod whose volumes the kubelet has not turned to: none is there, and none has failed.
func awaitsVolumeManager(s evidence.Snapshot, g evidence.Goroutine) bool {
	if _, failed := loggedFailure(s); failed || s.API == nil || !g.In(").WaitForAttachAndMount") {
		return false
	}
	return !slices.ContainsFunc(evidence.NeededVolumes(s.API), func(v *corev1.Volume) bool {
		return v.HostPath == nil && !slices.ContainsFunc(s.Volumes.Unready, func(u evidence.Volume) bool { return u.Name == v.Name && u.State == evidence.VolumeAbsent })
	})
}

// behindLoop reports whether the pod waits for one of the kubelet's loops, and that stands still.
func behindLoop(s evidence.Snapshot) bool {
	return slices.ContainsFunc(trails(s, s.Work, evidence.AsKubelet), func(t trail) bool { return t.loop })
}

package diagnose

import (
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// saturatedAt is the I/O pressure, in percent, from which the disk rather than the work sets the pace.
const saturatedAt = 40

// proveDiskSaturated needs pressure, and a thread of the runtime or the pod's shim caught waiting for the disk: pressure
// alone may come from a volume that the step has nothing to do with.
func proveDiskSaturated(s evidence.Snapshot) (Cause, bool) {
	pressure := s.Node.Host.Pressure
	if pressure == nil || pressure.Runtime < saturatedAt {
		return Cause{}, false
	}
	// With no step at all, or a node-wide call, the question is about the node.
	if s.Pod != (evidence.PodRef{}) && !s.MayBeIn(step.RunPodSandbox, step.CreateContainer, step.StartContainer,
		step.StopContainer, step.StopPodSandbox, step.RemoveContainer, step.RemovePodSandbox) {
		return Cause{}, false
	}
	if s.Step == step.StopContainer && s.Age() < s.Granted {
		return Cause{}, false
	}
	for _, p := range append([]evidence.Process{s.Node.Host.Runtime}, s.Host.Processes...) {
		t, waits := find(p.Threads, waitsForDisk)
		if !waits || p.Role == evidence.InContainer {
			continue
		}
		return Cause{
			Summary:        "the node's disk is saturated, and the runtime is waiting for it",
			Advice:         "ask the node's operator to find what is loading the disk",
			OperatorAdvice: "check whether the disk has hit its IOPS limit, and see which processes have written most",
			Command:        heavyWriters,
			Evidence: []Fact{
				pressureFact(*pressure),
				{Text: p.Ref().String() + " waits for the disk", PID: p.PID, Path: t.File},
				stackFact(t, p.PID),
			},
			Culprit: "disk",
		}, true
	}
	return Cause{}, false
}

func waitsForDisk(t evidence.Thread) bool {
	return t.State == 'D' && t.RemoteFilesystem() == "" && t.In("io_schedule", "folio_wait_", "wait_on_page",
		"wait_on_buffer", "jbd2_", "wait_transaction_locked", "xlog_", "xfs_log_force", "btrfs_sync_",
		"btrfs_commit_", "balance_dirty_pages", "wb_wait_for_completion", "submit_bio", "blk_", "rq_qos_wait",
		"sync_inodes_sb", "iomap_dio_rw")
}

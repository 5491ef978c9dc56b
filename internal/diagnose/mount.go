package diagnose

import (
	"fmt"
	"path"
	"regexp"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/step"
)

// mountBlocked explains a step by a thread that works for the pod and does not wake from a call into a filesystem
// that is frozen, or whose server is gone.
func mountBlocked(s Snapshot) (Cause, bool) {
	for _, b := range s.Host.Blocked {
		at, ok := s.blockedStep(b)
		if cause, blocked := s.blockedOn(b.Of, b.Thread, "the "+string(b.Role), b.Volume); ok && blocked {
			cause.Step = at
			return cause, true
		}
	}
	for _, p := range s.Host.Processes {
		at, ok := s.processStep(p)
		if !ok {
			continue
		}
		who := string(p.Role) + " " + p.Name
		if p.Role == InContainer {
			who = p.Name + " in " + s.containerOf(p)
		}
		for _, t := range p.Threads {
			if cause, blocked := s.blockedOn(p.ref(), t, who, s.volumeAt(p, t.Mount.Inside)); blocked {
				cause.Step = at
				return cause, true
			}
		}
	}
	return Cause{}, false
}

// runtimeDatabase matches the files of containerd's metadata and snapshot stores, wherever its root is.
var runtimeDatabase = regexp.MustCompile(`/io\.containerd\.(metadata|snapshotter)\.v1\.[^/]+/(meta\.db|metadata\.db|snapshots/new-\d+)$`)

// databaseBlocked explains the calls of all pods by one thread of the runtime: it is blocked within a transaction,
// and there is only one at a time.
func databaseBlocked(s Snapshot) (Cause, bool) {
	runtime := s.Node.Host.Runtime
	if s.Pod != (PodRef{}) && (s.Node.Proxied && s.Call.IsZero() && s.Abandoned.IsZero() || !s.mayBeIn(step.RunPodSandbox, step.PullImage,
		step.CreateContainer, step.StartContainer, step.StopContainer, step.StopPodSandbox, step.RemoveContainer, step.RemovePodSandbox)) {
		return Cause{}, false
	}
	for _, t := range runtime.Threads {
		if cause, blocked := s.blockedOn(runtime.ref(), t, "the runtime's database", ""); blocked && runtimeDatabase.MatchString(t.File) {
			return cause, true
		}
	}
	return Cause{}, false
}

// blockedStep says whether the step can be waiting for a thread of the runtime or the kubelet, and which step that is.
func (s Snapshot) blockedStep(b BlockedThread) (step.Name, bool) {
	switch {
	case b.Role == AsKubelet && s.Deleting:
		return step.VolumeTeardown, s.mayBeIn(step.VolumeSetup, step.VolumeTeardown)
	case b.Role == AsKubelet:
		return step.VolumeSetup, s.mayBeIn(step.VolumeSetup, step.VolumeTeardown)
	case b.Volume != "":
		return step.CreateContainer, s.mayBeIn(step.CreateContainer, step.StartContainer)
	}
	return "", s.needsRuntime()
}

// processStep is blockedStep for one of the pod's own processes.
func (s Snapshot) processStep(p Process) (step.Name, bool) {
	switch p.Role {
	case InContainer:
		return s.stopStep(p), s.awaits(p)
	case AsMounter:
		return s.blockedStep(BlockedThread{Role: AsKubelet})
	case AsCNIPlugin:
		return "", s.mayBeIn(step.RunPodSandbox, step.StopPodSandbox, step.RemovePodSandbox)
	case AsOCIRuntime:
		return s.ociStep(p), s.needsRuntime() && s.waitsForOCI(p)
	default:
		return "", s.needsRuntime()
	}
}

func (s Snapshot) blockedOn(of ProcessRef, t Thread, who, volume string) (Cause, bool) {
	kind, frozen := t.remoteFilesystem(), t.onFrozenFilesystem()
	if t.Asleep < hangsAfter || kind == "" && !frozen {
		return Cause{}, false
	}
	what, where := "a frozen filesystem", "the filesystem"
	if t.Mount.Point != "" {
		where = t.Mount.Point
	}
	advice := "find what froze " + where + ", such as a snapshot or a backup, then thaw it with fsfreeze --unfreeze"
	if !frozen {
		what = "a filesystem (" + kind + ") that does not answer"
		advice = "bring back the server of " + where + ", or unmount it with umount --force"
	}
	if minor, anonymous := strings.CutPrefix(t.Mount.Device, "0:"); kind == "FUSE" && anonymous {
		advice = fmt.Sprintf("restart the daemon behind %s, or fail its calls: echo 1 > /sys/fs/fuse/connections/%s/abort", where, minor)
	}
	if volume != "" {
		what = "volume " + volume + ", " + what
	}
	cause := Cause{
		Code:           MountBlocked,
		Summary:        who + " is blocked on " + what,
		Advice:         "ask the node's operator to revive or unmount that filesystem; a retry on this node blocks in the same way",
		OperatorAdvice: advice,
		Evidence:       []Fact{t.fact(of)},
		Since:          s.Node.Now.Add(-t.Asleep).Truncate(time.Millisecond),
	}
	if m := t.Mount; m.Device != "" {
		cause.Culprit = "mount:" + m.Device
		text := fmt.Sprintf("it is on %s, of type %s, device %s", where, m.Type, m.Device)
		cause.Evidence = append(cause.Evidence, Fact{Text: text, Path: m.Point})
	}
	cause.Evidence = append(cause.Evidence, t.stackFact(of.PID))
	return cause, true
}

// remoteFilesystem names the kind of filesystem whose server or daemon the thread waits for.
func (t Thread) remoteFilesystem() string {
	switch {
	case t.in("fuse_dev_", "fuse_uring_"): // a FUSE daemon, waiting for work
		return ""
	case t.in("nfs4_retry_setlk", "nlmclnt_wait", "nlmclnt_block", "fuse_setlk") && !t.in("rpc_wait_"): // another client has a file lock
		return ""
	case t.in("fuse_", "request_wait_answer"):
		return "FUSE"
	case t.in("nfs_", "nfs3_", "nfs4_", "rpc_wait_"):
		return "NFS"
	case t.in("cifs_", "smb2_", "SMB2_"):
		return "SMB"
	case t.in("ceph_"):
		return "CephFS"
	case t.in("v9fs_", "p9_"):
		return "9P"
	case t.in("autofs_wait"):
		return "autofs"
	case t.State != 'D' || !t.Mount.Remote:
		return ""
	case strings.HasPrefix(t.Mount.Type, "fuse"): // queued behind another thread, for a page or a folder's lock
		return "FUSE"
	}
	return t.Mount.Type
}

// onFrozenFilesystem recognises the lock that a writer takes. Moving a task between cgroups takes one of the same kind.
func (t Thread) onFrozenFilesystem() bool {
	return t.in("percpu_rwsem_wait", "percpu_down_read") && !t.in("cgroup") &&
		t.in("sb_start_", "mnt_want_write", "vfs_write", "vfs_fallocate", "do_iter_write", "do_page_mkwrite",
			"do_sys_ftruncate", "do_ftruncate", "do_splice", "xfs_trans_alloc")
}

// volumeAt names the innermost volume of a process's container that holds a mount point.
func (s Snapshot) volumeAt(p Process, point string) (volume string) {
	name, longest := s.containerName(p.ContainerID), 0
	for _, c := range s.specs() {
		for _, m := range c.VolumeMounts {
			if at := path.Clean(m.MountPath); c.Name == name && len(at) > longest && strings.HasPrefix(point+"/", at+"/") {
				volume, longest = m.Name, len(at)
			}
		}
	}
	return volume
}

package diagnose

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var mountBlocked = Kind{Code: "mount-blocked", Traits: HoldsCall, Prove: proveMountBlocked}

// proveMountBlocked explains a step by a thread that works for the pod and does not wake from a call into a filesystem
// that is frozen, whose device is suspended, or whose server is gone.
func proveMountBlocked(s evidence.Snapshot) (Cause, bool) {
	for _, b := range s.Host.Blocked {
		at, ok := blockedStep(s, b)
		if cause, blocked := blockedOn(s, b.Of, b.Thread, "the "+string(b.Role), b.Volume); ok && blocked {
			cause.Step = cmp.Or(at, s.Step)
			return cause, true
		}
	}
	for _, p := range s.Host.Processes {
		at, ok := processStep(s, p)
		if !ok {
			continue
		}
		who := string(p.Role) + " " + p.Name
		if p.Role == evidence.InContainer {
			who = p.Name + " in " + containerOf(s, p)
		}
		for _, t := range p.Threads {
			if cause, blocked := blockedOn(s, p.Ref(), t, who, volumeAt(s, p, t.Mount.Inside)); blocked {
				cause.Step = cmp.Or(at, s.Step)
				return cause, true
			}
		}
	}
	return Cause{}, false
}

var databaseBlocked = Kind{Code: mountBlocked.Code, Traits: mountBlocked.Traits | WholeNode, Prove: proveDatabaseBlocked}

// runtimeDatabase matches the files of containerd's metadata and snapshot stores, wherever its root is.
var runtimeDatabase = regexp.MustCompile(`/io\.containerd\.(metadata|snapshotter)\.v1\.[^/]+/(meta\.db|metadata\.db|snapshots/new-\d+)$`)

// proveDatabaseBlocked explains the calls of all pods by one thread of the runtime: it is blocked within a transaction,
// and there is only one at a time.
func proveDatabaseBlocked(s evidence.Snapshot) (Cause, bool) {
	runtime := s.Node.Host.Runtime
	if s.Pod != (evidence.PodRef{}) && (s.NoCall() && s.Abandoned.IsZero() || !s.MayBeIn(step.RunPodSandbox, step.PullImage,
		step.CreateContainer, step.StartContainer, step.StopContainer, step.StopPodSandbox, step.RemoveContainer, step.RemovePodSandbox)) {
		return Cause{}, false
	}
	for _, t := range runtime.Threads {
		if cause, blocked := blockedOn(s, runtime.Ref(), t, "the runtime's database", ""); blocked && runtimeDatabase.MatchString(t.File) {
			return cause, true
		}
	}
	return Cause{}, false
}

func blockedOn(s evidence.Snapshot, of evidence.ProcessRef, t evidence.Thread, who, volume string) (Cause, bool) {
	kind, m := remoteFilesystem(t), t.Mount
	if kind != "" && !m.Remote {
		m = evidence.Mount{} // a link that was not followed has led elsewhere
	}
	cause := Cause{
		Advice:   "ask the node's operator to revive that filesystem; a retry on this node blocks in the same way",
		Evidence: []Fact{threadFact(t, of)},
		Since:    s.Node.Now.Add(-t.Asleep).Truncate(time.Millisecond),
	}
	var what string
	switch where := cmp.Or(m.Point, "the filesystem"); {
	case t.Asleep < hangsAfter:
		return Cause{}, false
	case m.Suspended != "" && t.State == 'D':
		// Suspending a device also freezes its filesystem, but to thaw that would hang for good.
		what = "a filesystem whose device is suspended"
		cause.OperatorAdvice, cause.Command = "find what suspended the device, such as a snapshot or a resize, then resume it", command("dmsetup", "resume", m.Suspended)
		cause.Evidence = append(cause.Evidence, Fact{Text: "device-mapper device " + m.Suspended + " is suspended"})
	case onFrozenFilesystem(t):
		what, cause.OperatorAdvice = "a frozen filesystem", "find what froze "+where+", such as a snapshot or a backup, then thaw it"
		if m.Point != "" {
			cause.Command = command("fsfreeze", "--unfreeze", m.Point)
		} else if len(s.Node.Host.Suspended) > 0 {
			cause.OperatorAdvice, cause.Command = "do not run fsfreeze, which hangs on a suspended device; see whether it is on one", "dmsetup info --columns"
		} else {
			cause.OperatorAdvice += "; there is no command, as its mount point is not known"
		}
	case kind == "":
		return Cause{}, false
	default:
		what = "a filesystem (" + kind + ") that does not answer"
		const goesOn = ", or the node's connection to it, and the pod goes on; this lists the mounts without touching them"
		cause.OperatorAdvice, cause.Command = "bring back the server of "+where+goesOn, "grep -E ' (nfs4?|cifs|smb3|ceph|9p|fuse[^ ]*) ' /proc/mounts"
		if m.Server != "" {
			cause.OperatorAdvice = "bring back the server at " + m.Server + goesOn
			cause.Evidence, cause.Culprit = append(cause.Evidence, Fact{Text: "its server is " + m.Server}), "server:"+m.Server
		}
		if minor, anonymous := strings.CutPrefix(m.Device, "0:"); kind == "FUSE" && anonymous {
			cause.OperatorAdvice = "restart the daemon behind " + where + ", or fail all its calls, which loses what it has not written"
			cause.Command = write("1", "/sys/fs/fuse/connections/"+minor+"/abort")
		}
	}
	if volume != "" {
		what = "volume " + volume + ", " + what
	}
	cause.Summary = who + " is blocked on " + what
	if m.Device != "" {
		cause.Culprit = cmp.Or(cause.Culprit, "mount:"+m.Device)
		text := fmt.Sprintf("it is on %s, of type %s, device %s", cmp.Or(m.Point, "a filesystem"), m.Type, m.Device)
		cause.Evidence = append(cause.Evidence, Fact{Text: text, Path: m.Point})
	}
	cause.Evidence = append(cause.Evidence, stackFact(t, of.PID))
	return cause, true
}

// remoteFilesystem names the kind of filesystem whose server or daemon the thread waits for.
func remoteFilesystem(t evidence.Thread) string {
	switch {
	case t.In("fuse_dev_", "fuse_uring_"): // a FUSE daemon, waiting for work
		return ""
	case t.In("nfs4_retry_setlk", "nlmclnt_wait", "nlmclnt_block", "fuse_setlk") && !t.In("rpc_wait_"): // another client has a file lock
		return ""
	case t.In("fuse_", "request_wait_answer"):
		return "FUSE"
	case t.In("nfs_", "nfs3_", "nfs4_", "rpc_wait_"):
		return "NFS"
	case t.In("cifs_", "smb2_", "SMB2_"):
		return "SMB"
	case t.In("ceph_"):
		return "CephFS"
	case t.In("v9fs_", "p9_"):
		return "9P"
	case t.In("autofs_wait"):
		return "autofs"
	case t.State != 'D' || !t.Mount.Remote:
		return ""
	case strings.HasPrefix(t.Mount.Type, "fuse"): // queued behind another thread, for a page or a directory's lock
		return "FUSE"
	}
	return t.Mount.Type
}

// onFrozenFilesystem recognises the lock that a writer takes. Moving a task between cgroups takes one of the same kind.
func onFrozenFilesystem(t evidence.Thread) bool {
	return t.In("percpu_rwsem_wait", "percpu_down_read") && !t.In("cgroup") &&
		t.In("sb_start_", "mnt_want_write", "vfs_write", "vfs_fallocate", "do_iter_write", "do_page_mkwrite",
			"do_sys_ftruncate", "do_ftruncate", "do_splice", "xfs_trans_alloc")
}

// volumeAt names the innermost volume of a process's container that holds a mount point.
func volumeAt(s evidence.Snapshot, p evidence.Process, point string) (volume string) {
	longest := 0
	for _, m := range evidence.SpecOf(s.API, s.ContainerName(p.ContainerID)).VolumeMounts {
		if at := path.Clean(m.MountPath); len(at) > longest && strings.HasPrefix(point+"/", at+"/") {
			volume, longest = m.Name, len(at)
		}
	}
	return volume
}

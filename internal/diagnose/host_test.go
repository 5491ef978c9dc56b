package diagnose

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

var probedAt = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)

// inCall is a pod with the containers app and side, one minute into a call. PIDs in these tests have four digits.
func inCall(name step.Name, changes ...func(*evidence.Snapshot)) evidence.Snapshot {
	pod, since := evidence.PodRef{Namespace: "shop", Name: "web-0", UID: "u"}, probedAt.Add(-time.Minute)
	s := evidence.Snapshot{
		Subject: evidence.Subject{Pod: pod, Step: name, Since: since, Call: since, Container: "app", ContainerID: "c1"},
		Node: &evidence.Node{Now: probedAt, Kubelet: evidence.Kubelet{PID: 1002, LastRelist: probedAt}, Runtime: evidence.Runtime{Pods: map[string]*evidence.RuntimePod{"u": {
			Pod: pod, Sandboxes: []evidence.Sandbox{{ID: "s", Ready: true}},
			Containers: []evidence.Container{{ID: "c1", Name: "app", State: evidence.Running}, {ID: "c2", Name: "side", State: evidence.Running}},
		}}}},
	}
	for _, change := range changes {
		change(&s)
	}
	return withWaits(s)
}

// withWaits stands in for the collector's walk, with what the processes and threads show by themselves.
func withWaits(s evidence.Snapshot) evidence.Snapshot {
	blocked := func(key waitfor.Key, node waitfor.Node, threads ...evidence.Thread) waitfor.Graph {
		for _, t := range threads {
			if mount := t.BlockedOn(); mount != nil {
				node.File = t.Mount.Inside
				return append(mount, waitfor.Vertex{Key: key, Node: node, Edges: []waitfor.Edge{{To: mount[0].Key, Verb: waitfor.BlockedOn, Proof: waitfor.Kernel}}})
			}
		}
		return waitfor.Graph{{Key: key, Node: node}}
	}
	threads := slices.Clone(s.Node.Host.Runtime.Threads)
	for _, b := range s.Host.Blocked {
		threads = append(threads, b.Thread)
	}
	for _, t := range threads {
		s.Node.Host.Waits = append(s.Node.Host.Waits, blocked(t.Key(), waitfor.Node{PID: 1001, For: t.Asleep, Stack: t.Stack}, t)...)
	}
	for i, p := range s.Host.Processes {
		s.Host.Processes[i].Key = processKey(p.PID)
		party := p.Party()
		party.Owner = waitfor.Owner{UID: s.Pod.UID, ContainerID: p.ContainerID}
		graph := blocked(processKey(p.PID), party, p.Threads...)
		own := &graph[len(graph)-1]
		for _, child := range s.Host.Processes[i+1:] {
			if child.Depth == p.Depth+1 {
				own.Edges = slices.Insert(own.Edges, 0, waitfor.Edge{To: processKey(child.PID), Verb: waitfor.WaitsFor, Proof: waitfor.Kernel})
			}
		}
		if cgroup := (waitfor.Key{Kind: waitfor.Cgroup, ID: p.FrozenBy}); p.FrozenBy != "" {
			own.Edges = []waitfor.Edge{{To: cgroup, Verb: waitfor.HeldBy, Proof: waitfor.Kernel}}
			graph = append(graph, waitfor.Vertex{Key: cgroup, Node: waitfor.Node{Name: p.FrozenBy, State: waitfor.Frozen}})
		}
		s.Host.Waits = append(s.Host.Waits, graph...)
	}
	return s
}

func processKey(pid int) waitfor.Key {
	return waitfor.Key{Kind: waitfor.Process, ID: strconv.Itoa(pid)}
}

// lockedBy has a process wait for a lock that another holds.
func lockedBy(pid int, name string, holder waitfor.Node) func(*evidence.Snapshot) {
	lock := waitfor.Key{Kind: waitfor.Lock, ID: name}
	return func(s *evidence.Snapshot) {
		s.Host.Waits = append(s.Host.Waits,
			waitfor.Vertex{Key: processKey(pid), Node: waitfor.Node{Name: "iptables", PID: pid}, Edges: []waitfor.Edge{{To: lock, Verb: waitfor.WaitsFor, Proof: waitfor.Kernel}}},
			waitfor.Vertex{Key: lock, Node: waitfor.Node{Name: name}, Edges: []waitfor.Edge{{To: processKey(holder.PID), Verb: waitfor.HeldBy, Proof: waitfor.Kernel}}},
			waitfor.Vertex{Key: processKey(holder.PID), Node: holder})
	}
}

func withProcesses(list ...evidence.Process) func(*evidence.Snapshot) {
	return func(s *evidence.Snapshot) { s.Host.Processes = append(s.Host.Processes, list...) }
}

func withShim(shim evidence.Shim) func(*evidence.Snapshot) {
	shim.Pod, shim.Process.PID = evidence.PodRef{Namespace: "other", Name: "guilty", UID: "g"}, 1005
	return func(s *evidence.Snapshot) { s.Host.Shims = []evidence.Shim{shim} }
}

func asleepIn(frames string, asleep time.Duration) []evidence.Thread {
	return []evidence.Thread{{TID: 1009, State: 'D', Stack: strings.Fields(frames), Asleep: asleep, File: "/mnt/x", Mount: evidence.Mount{Point: "/mnt", Device: "0:50"}}}
}

func inApp(threads []evidence.Thread) evidence.Process {
	return evidence.Process{PID: 1007, Name: "ls", Role: evidence.InContainer, Head: true, ContainerID: "c1", Threads: threads}
}

func but(p evidence.Process, change func(*evidence.Process)) evidence.Process {
	change(&p)
	return p
}

// hostCause leaves out the causes that any pod in a hook or a wait would get.
func hostCause(s evidence.Snapshot) Cause {
	cause, _ := firstProven(only("mount-blocked", "cgroup-frozen", "cni-hung", "shim-unresponsive", "oci-runtime-hung", "process-unkillable", "runtime-file-walk", "runtime-down", "runtime-stalled", "kubelet-stalled", "sigterm-ignored", "disk-saturated", "retry-loop"), s)
	return cause
}

func TestHostCauses(t *testing.T) {
	const long = time.Minute
	var (
		plugin  = evidence.Process{PID: 4121, Name: "portmap", Role: evidence.AsCNIPlugin, Head: true, Verb: "ADD", Started: probedAt.Add(-long)}
		waiter  = evidence.Process{PID: 4130, Name: "iptables", Role: evidence.AsCNIPlugin, Depth: 1}
		runc    = evidence.Process{PID: 1006, Name: "runc", Role: evidence.AsOCIRuntime, Head: true, Verb: "create", ContainerID: "c1", Started: probedAt.Add(-long / 2)}
		nfs     = asleepIn("rpc_wait_bit_killable __rpc_execute nfs4_proc_getattr", long)
		fsync   = asleepIn("io_schedule folio_wait_bit_common ext4_sync_file", 0)
		frozen  = but(inApp(nil), func(p *evidence.Process) { p.FrozenBy = "/sys/fs/cgroup/pod/cgroup.freeze" })
		deaf    = but(inApp(nil), func(p *evidence.Process) { p.Main, p.Sigterm = true, evidence.SignalIgnored })
		dying   = func(p *evidence.Process) { p.Dying = long }
		syncing = evidence.Shim{Process: evidence.Process{Role: evidence.AsShim, Threads: fsync}, Unanswered: "State", Silent: long}
		running = evidence.Process{Threads: []evidence.Thread{{State: 'R'}}}

		onDevice = func(frames string) evidence.Process {
			return but(inApp(asleepIn(frames, long)), func(p *evidence.Process) { p.Threads[0].Mount.Suspended = "my data" })
		}
		hook      = func(s *evidence.Snapshot) { s.Executable = "ls" }
		wholeNode = func(s *evidence.Snapshot) { s.Pod = evidence.PodRef{} }
		waiting   = func(s *evidence.Snapshot) { s.Call = time.Time{} }
		pressure  = func(percent float64, threads []evidence.Thread) func(*evidence.Snapshot) {
			return func(s *evidence.Snapshot) {
				s.Node.Host = evidence.NodeHost{Pressure: &evidence.IOPressure{Some: 80, Runtime: percent}, Runtime: evidence.Process{PID: 1001, Threads: threads}}
			}
		}
		failing = func(runtime string, repeats int, text string) func(*evidence.Snapshot) {
			return func(s *evidence.Snapshot) {
				s.Node.Runtime.Name, s.Repeats, s.LastError, s.ErrorClass = runtime, repeats, text, step.ClassOf(text)
				s.Call = probedAt
			}
		}
		silentKubelet = func(s *evidence.Snapshot) { s.Node.Kubelet.LastRelist = probedAt.Add(-long) }
		silentRuntime = func(s *evidence.Snapshot) { s.Node.Runtime.Silent = 5 * time.Second }
	)
	const stage = "kubelet may be retrying requests that are timing out in CRI-O due to system load. Currently at stage %s: context deadline exceeded"

	for name, c := range map[string]struct {
		seen evidence.Snapshot
		code Code
		says string // in the summary, the evidence or the operator's advice
	}{
		"plugin's child waits for a lock": {inCall(step.RunPodSandbox, withProcesses(plugin, waiter), lockedBy(4130, "/run/xtables.lock", waitfor.Node{Name: "iptables-restore", PID: 1977})),
			"cni-hung", "the lock on /run/xtables.lock is held by iptables-restore (1977)"},
		"plugin has only just begun":      {inCall(step.RunPodSandbox, withProcesses(but(plugin, func(p *evidence.Process) { p.Started = probedAt }))), "", ""},
		"plugin was young when last seen": {inCall(step.RunPodSandbox, withProcesses(plugin), func(s *evidence.Snapshot) { s.Host.At = plugin.Started }), "", ""},
		"shim syncs the disk":             {inCall(step.StopContainer, withShim(syncing)), "shim-unresponsive", "ending the shim does not help"},
		"shim syncs a saturated disk":     {inCall(step.StopContainer, withShim(syncing), withProcesses(syncing.Process), pressure(90, nil)), "disk-saturated", "waits for the disk"},
		"NFS file lock":                   {inCall(step.InitContainer, withProcesses(inApp(asleepIn("nfs4_retry_setlk nfs4_proc_lock nfs_flock", long)))), "", ""},
		"PID 1 waits for a child that frees memory": {inCall(step.StopContainer, withProcesses(
			but(inApp(asleepIn("do_wait zap_pid_ns_processes do_exit", long)), dying), but(inApp(running.Threads), func(p *evidence.Process) { p.PID++ }),
		)), "", ""},
		"runtime fails its lists": {inCall(step.KubeletWait, func(s *evidence.Snapshot) { s.Node.Runtime.Down, s.Node.Runtime.Refuses = "too large", true }), "runtime-down", "answers: too large"},
		"plugin beside a pull":    {inCall(step.PullImage, withProcesses(plugin)), "", ""},

		"runc waits for a hook": {inCall(step.StartContainer, withProcesses(runc, evidence.Process{PID: 1007, Name: "runc", Role: evidence.AsOCIRuntime, Depth: 1}, evidence.Process{PID: 1008, Name: "gpu-hook", Role: evidence.AsOCIRuntime, Depth: 1})), "oci-runtime-hung", "runc (create) is waiting for its child gpu-hook"},
		"runc for a pod that never restarts": {inCall(step.StartContainer, withProcesses(runc), func(s *evidence.Snapshot) {
			s.API = &corev1.Pod{Spec: corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever}}
		}), "oci-runtime-hung", "fails for good"},
		"runc lacks a processor": {inCall(step.StartContainer, withProcesses(but(runc, func(p *evidence.Process) { p.Started = probedAt.Add(-starvedFor) }),
			evidence.Process{Role: evidence.AsOCIRuntime, Depth: 1, Threads: running.Threads})), "", ""},
		"runc for another container":  {inCall(step.StartContainer, withProcesses(but(runc, func(p *evidence.Process) { p.ContainerID = "c2" }))), "", ""},
		"wrapper that became another": {inCall(step.StartContainer, withProcesses(but(runc, func(p *evidence.Process) { p.Verb = "" }))), "oci-runtime-hung", "runc has not returned"},
		"daemon that a hook left":     {inCall(step.StartContainer, withProcesses(but(runc, func(p *evidence.Process) { p.Verb, p.Started = "", probedAt.Add(-time.Hour) }))), "", ""},

		"shim is silent":         {inCall(step.StopContainer, withShim(evidence.Shim{Unanswered: "Connect", Silent: 2 * time.Second})), "shim-unresponsive", "has not answered Connect for 2s"},
		"shim was just asked":    {inCall(step.StopContainer, withShim(evidence.Shim{Unanswered: "Connect", Silent: time.Second})), "", ""},
		"shim lacks a processor": {inCall(step.StopContainer, withShim(evidence.Shim{Unanswered: "Connect", Silent: 5 * time.Second, Process: running})), "", ""},
		"shim waits for runc":    {inCall(step.StartContainer, withShim(evidence.Shim{Unanswered: "State", Silent: long, Runs: runc.Ref()}), withProcesses(runc)), "oci-runtime-hung", "runc"},
		"old shim waits for another container's runc": {inCall(step.StopContainer, withShim(evidence.Shim{Unanswered: "Connect", Silent: long, Runs: runc.Ref()}),
			withProcesses(but(runc, func(p *evidence.Process) { p.ContainerID = "c2" }))), "oci-runtime-hung", "runc (create)"},
		"old shim's runc holds up statistics": {inCall("ListContainerStats", wholeNode, withShim(evidence.Shim{Unanswered: "Connect", Silent: long, Runs: runc.Ref()})),
			"shim-unresponsive", "crilens explain other/guilty"},
		"shim holds up statistics": {inCall("ListContainerStats", wholeNode, withShim(evidence.Shim{Process: evidence.Process{Stopped: true}})), "shim-unresponsive", "the shim of pod other/guilty"},
		"shim beside a list":       {inCall(step.ListPodSandbox, wholeNode, withShim(evidence.Shim{Process: evidence.Process{Stopped: true}})), "", ""},

		"hook on dead NFS":              {inCall(step.PostStartHook, hook, withProcesses(inApp(nfs))), "mount-blocked", "ls in container app is blocked on a filesystem (NFS)"},
		"hook on busy NFS":              {inCall(step.PostStartHook, hook, withProcesses(inApp(asleepIn("rpc_wait_bit_killable", time.Second)))), "", ""},
		"hook beside a blocked program": {inCall(step.PostStartHook, hook, withProcesses(but(inApp(nfs), func(p *evidence.Process) { p.Main = true }))), "", ""},
		"mount of a dead NFS server": {inCall(step.VolumeSetup, waiting, withProcesses(
			evidence.Process{PID: 1010, Name: "mount", Role: evidence.AsMounter, Head: true},
			evidence.Process{PID: 1011, Name: "mount.nfs", Role: evidence.AsMounter, Depth: 1, Threads: []evidence.Thread{{State: 'D', Stack: nfs[0].Stack, Asleep: long}}},
		)), "mount-blocked", "mount.nfs is blocked on a filesystem (NFS) that does not answer[{mount.nfs (1011) is blocked on a mount (NFS), which"},
		"dead SMB":                 {inCall(step.StopContainer, withProcesses(inApp(asleepIn("wait_for_response cifs_send_recv", long)))), "mount-blocked", "(SMB)"},
		"dead CephFS":              {inCall(step.StopContainer, withProcesses(inApp(asleepIn("ceph_mdsc_wait_request", long)))), "mount-blocked", "(CephFS)"},
		"idle FUSE daemon":         {inCall(step.StopContainer, withProcesses(inApp(asleepIn("fuse_dev_do_read fuse_dev_read", long)))), "", ""},
		"frozen filesystem":        {inCall(step.StopContainer, withProcesses(inApp(asleepIn("percpu_rwsem_wait __percpu_down_read mnt_want_write", long)))), "mount-blocked", "a frozen filesystem"},
		"suspended device":         {inCall(step.StopContainer, withProcesses(onDevice("percpu_rwsem_wait mnt_want_write"))), "mount-blocked", ": dmsetup resume 'my data'"},
		"suspended with no freeze": {inCall(step.StopContainer, withProcesses(but(onDevice("io_schedule folio_wait_bit_common"), dying))), "mount-blocked", "device my data, which is suspended"},
		"frozen, perhaps by a suspended device": {inCall(step.StopContainer, func(s *evidence.Snapshot) {
			withProcesses(onDevice("percpu_rwsem_wait mnt_want_write"))(s)
			s.Host.Processes[0].Threads[0].Mount, s.Node.Host.Suspended = evidence.Mount{}, []string{"data"}
		}), "mount-blocked", "do not run fsfreeze"},
		"move between cgroups": {inCall(step.StopContainer, withProcesses(inApp(asleepIn("percpu_rwsem_wait cgroup_procs_write vfs_write", long)))), "", ""},
		"kubelet's thread during a pull": {inCall(step.PullImage, func(s *evidence.Snapshot) {
			s.Host.Blocked = []evidence.BlockedThread{{Role: evidence.AsKubelet, Thread: nfs[0]}}
		}), "", ""},

		"frozen under cgroup v2":   {inCall(step.StopContainer, withProcesses(frozen)), "cgroup-frozen", "container app is frozen and cannot act on SIGTERM"},
		"another container frozen": {inCall(step.StopContainer, withProcesses(but(frozen, func(p *evidence.Process) { p.ContainerID = "c2" }))), "", ""},
		"stuck in a driver":        {inCall(step.StopContainer, withProcesses(but(inApp(asleepIn("os_acquire_rwlock_write", long)), dying))), "process-unkillable", "os_acquire_rwlock_write"},
		"exits slowly":             {inCall(step.StopContainer, withProcesses(but(inApp(running.Threads), dying))), "", ""},
		"deaf within the grace":    {inCall(step.StopContainer, withProcesses(deaf), func(s *evidence.Snapshot) { s.Granted = time.Hour }), "sigterm-ignored", "does not handle SIGTERM"},
		"deaf after the grace":     {inCall(step.StopContainer, withProcesses(deaf)), "", ""},

		"relabelling": {inCall(step.CreateContainer, func(s *evidence.Snapshot) {
			s.Host.Walk = &evidence.FileWalk{Volume: "data", Files: 50, Since: s.Since}
		}), "runtime-file-walk", "every file of volume data"},
		"a file or two": {inCall(step.CreateContainer, func(s *evidence.Snapshot) { s.Host.Walk = &evidence.FileWalk{Files: 2, Since: s.Since} }), "", ""},

		"saturated disk":       {inCall(step.CreateContainer, pressure(80, fsync)), "disk-saturated", "some 80%"},
		"pressure elsewhere":   {inCall(step.CreateContainer, pressure(80, nil)), "", ""},
		"an ordinary fsync":    {inCall(step.CreateContainer, pressure(3, fsync)), "", ""},
		"pressure and a hook":  {inCall(step.PostStartHook, pressure(80, fsync)), "", ""},
		"runtime is silent":    {inCall(step.KubeletWait, waiting, silentKubelet, silentRuntime), "runtime-stalled", "list call for 5s"},
		"runtime is starved":   {inCall(step.KubeletWait, waiting, silentKubelet, silentRuntime, pressure(0, running.Threads)), "", ""},
		"kubelet is silent":    {inCall(step.KubeletWait, waiting, silentKubelet), "kubelet-stalled", "1m ago"},
		"kubelet made a call":  {inCall(step.CreateContainer, silentKubelet), "", ""},
		"kubelet is not heard": {inCall(step.KubeletWait, waiting, func(s *evidence.Snapshot) { s.Node.Kubelet.LastRelist = time.Time{} }), "", ""},

		"three like failures":        {inCall(step.RunPodSandbox, failing("containerd", 3, "open /run/flannel/subnet.env: no such file")), "retry-loop", "3 times in a row: open <path>"},
		"a long error keeps its end": {inCall(step.RunPodSandbox, failing("containerd", 3, strings.Repeat("failed to start: ", 40)+"no space left")), "retry-loop", "start: no space left[{"},
		"name is reserved":           {inCall(step.RunPodSandbox, failing("containerd", 3, `failed to reserve sandbox name "x": name "x" is reserved for "y"`)), "retry-loop", "an earlier attempt may still hold it"},
		"a pod quotes that":          {inCall(step.RunPodSandbox, failing("containerd", 3, `failed to write sysctl = "name is reserved"`)), "retry-loop", "3 times in a row"},
		"two failures":               {inCall(step.RunPodSandbox, failing("containerd", 2, "no address left")), "", ""},
		"an error's words alone":     {inCall(step.RunPodSandbox, failing("cri-o", 1, fmt.Sprintf(stage, "sandbox network creation"))), "", ""},
	} {
		cause := hostCause(c.seen)
		if all := fmt.Sprint(cause.Summary, cause.Evidence, cause.OperatorAdvice, ": ", cause.Command); cause.Code != c.code || !strings.Contains(all, c.says) {
			t.Errorf("%s: got %q %s, want %q and %q", name, cause.Code, all, c.code, c.says)
		}
		if public := cause.Summary + " " + cause.Advice; regexp.MustCompile(`\d{4}|\s/\w`).MatchString(public) {
			t.Errorf("%s: the pod's users would read a PID or a path in %q", name, public)
		}
		if cause.Code != "" && (cause.Advice == "" || len(cause.Evidence) == 0) {
			t.Errorf("%s: no advice or no evidence in %+v", name, cause)
		}
	}
}

func TestHostFactsShowTheTreeAndAMissedExit(t *testing.T) {
	threads := append(asleepIn("fuse_get_req vfs_statx do_syscall_64", time.Minute), asleepIn("fuse_get_req vfs_statx do_syscall_64", time.Second)...)
	s := inCall(step.StopContainer,
		withShim(evidence.Shim{Process: evidence.Process{Name: "shim"}, Version: 3, Tasks: []evidence.Task{{ID: "c1", State: "stopped", PID: 1007, Since: probedAt.Add(-time.Minute)}}}),
		withProcesses(evidence.Process{PID: 1005, Name: "shim", Role: evidence.AsShim, Started: probedAt}, but(inApp(threads), func(p *evidence.Process) { p.Depth, p.Started = 1, probedAt })))
	s.Node.Runtime.Listed = probedAt
	var got []string
	for _, fact := range Seen(s, false)[4:] { // after the runtime's lists and the call
		got = append(got, fact.Text)
	}
	const want = `the runtime lists container app as running, but its shim says stopped
shim shim (1005) answers: c1 is stopped (1007); task API v3
shim (1005): shim, started 03:04:05Z
  ls (1007): container c1, started 03:04:05Z, 2 threads
    thread 1009 and 1 more, state D for 1m or more, on /mnt/x: fuse_get_req < vfs_statx`
	if text := strings.Join(got, "\n"); text != want {
		t.Errorf("got:\n%s", text)
	}
}

func TestInitDiscardsSigtermUnlessItHandlesIt(t *testing.T) {
	for disposition, want := range map[evidence.Disposition][2]bool{
		0: {}, evidence.SignalCaught: {}, evidence.SignalBlocked: {}, evidence.SignalDefault: {false, true}, evidence.SignalIgnored: {true, true},
	} {
		for i, init := range []bool{false, true} {
			if got := discardsSigterm(evidence.Process{Sigterm: disposition, NamespaceInit: init}); got != want[i] {
				t.Errorf("disposition %d, PID 1 %t: got %t", disposition, init, got)
			}
		}
	}
}

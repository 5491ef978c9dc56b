package diagnose

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/step"
)

var probedAt = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)

// inCall is a pod with the containers app and side, one minute into a call. PIDs in these tests have four digits.
func inCall(name step.Name, changes ...func(*Snapshot)) Snapshot {
	pod, since := PodRef{"shop", "web-0", "u"}, probedAt.Add(-time.Minute)
	s := Snapshot{
		Subject: Subject{Pod: pod, Step: name, Since: since, Call: since, Container: "app", ContainerID: "c1"},
		Node: &Node{Now: probedAt, Proxied: true, Kubelet: Kubelet{PID: 1002, LastRelist: probedAt}, Runtime: Runtime{Pods: map[string]*RuntimePod{"u": {
			Pod: pod, Sandboxes: []Sandbox{{ID: "s", Ready: true}},
			Containers: []Container{{ID: "c1", Name: "app", State: Running}, {ID: "c2", Name: "side", State: Running}},
		}}}},
	}
	for _, change := range changes {
		change(&s)
	}
	return s
}

func withProcesses(list ...Process) func(*Snapshot) {
	return func(s *Snapshot) { s.Host.Processes = append(s.Host.Processes, list...) }
}

func withShim(shim Shim) func(*Snapshot) {
	shim.Pod, shim.Process.PID = PodRef{"other", "guilty", "g"}, 1005
	return func(s *Snapshot) { s.Host.Shims = []Shim{shim} }
}

func asleepIn(frames string, asleep time.Duration) []Thread {
	return []Thread{{TID: 1009, State: 'D', Stack: strings.Fields(frames), Asleep: asleep, File: "/mnt/x", Mount: Mount{Point: "/mnt", Device: "0:50"}}}
}

func inApp(threads []Thread) Process {
	return Process{PID: 1007, Name: "ls", Role: InContainer, Head: true, ContainerID: "c1", Threads: threads}
}

func (p Process) but(change func(*Process)) Process {
	change(&p)
	return p
}

func firstProven(s Snapshot) Cause {
	for _, prove := range []rule{
		mountBlocked, cgroupFrozen, cniHung, shimUnresponsive, ociRuntimeHung, processUnkillable, runtimeFileWalk,
		runtimeDown, runtimeStalled, kubeletStalled, deafToSigterm, diskSaturated, criOStage, retryLoop,
	} {
		if cause, ok := prove(s); ok {
			return cause
		}
	}
	return Cause{}
}

func TestHostCauses(t *testing.T) {
	const long = time.Minute
	var (
		plugin  = Process{PID: 4121, Name: "portmap", Role: AsCNIPlugin, Head: true, Verb: "ADD", Started: probedAt.Add(-long)}
		waiter  = Process{PID: 4130, Name: "iptables", Role: AsCNIPlugin, Depth: 1, Wait: Wait{Kind: ForLock, On: "/run/xtables.lock", By: ProcessRef{1977, "iptables-restore"}}}
		runc    = Process{PID: 1006, Name: "runc", Role: AsOCIRuntime, Head: true, Verb: "create", ContainerID: "c1", Started: probedAt.Add(-long / 2)}
		nfs     = asleepIn("rpc_wait_bit_killable __rpc_execute nfs4_proc_getattr", long)
		fsync   = asleepIn("io_schedule folio_wait_bit_common ext4_sync_file", 0)
		frozen  = inApp(nil).but(func(p *Process) { p.FrozenBy = "/sys/fs/cgroup/pod/cgroup.freeze" })
		deaf    = inApp(nil).but(func(p *Process) { p.Main, p.DeafToTerm = true, true })
		dying   = func(p *Process) { p.Dying = long }
		syncing = Shim{Process: Process{Role: AsShim, Threads: fsync}, Unanswered: "State", Silent: long}
		running = Process{Threads: []Thread{{State: 'R'}}}

		hook      = func(s *Snapshot) { s.Executable = "ls" }
		wholeNode = func(s *Snapshot) { s.Pod = PodRef{} }
		waiting   = func(s *Snapshot) { s.Call = time.Time{} }
		pressure  = func(percent float64, threads []Thread) func(*Snapshot) {
			return func(s *Snapshot) {
				s.Node.Host = NodeHost{Pressure: &IOPressure{Some: 80, Runtime: percent}, Runtime: Process{PID: 1001, Threads: threads}}
			}
		}
		failing = func(runtime string, repeats int, text string) func(*Snapshot) {
			return func(s *Snapshot) { s.Node.Runtime.Name, s.Repeats, s.LastError = runtime, repeats, text }
		}
		silentKubelet = func(s *Snapshot) { s.Node.Kubelet.LastRelist = probedAt.Add(-long) }
		silentRuntime = func(s *Snapshot) { s.Node.Runtime.Silent = 5 * time.Second }
	)
	const stage = "kubelet may be retrying requests that are timing out in CRI-O due to system load. Currently at stage %s: context deadline exceeded"

	for name, c := range map[string]struct {
		seen Snapshot
		code Code
		says string // in the summary, the evidence or the operator's advice
	}{
		"plugin's child waits for a lock": {inCall(step.RunPodSandbox, withProcesses(plugin, waiter)), CNIHung, "portmap (4121) > iptables (4130) waits for a lock on /run/xtables.lock"},
		"plugin has only just begun":      {inCall(step.RunPodSandbox, withProcesses(plugin.but(func(p *Process) { p.Started = probedAt }))), "", ""},
		"plugin was young when last seen": {inCall(step.RunPodSandbox, withProcesses(plugin), func(s *Snapshot) { s.Host.At = plugin.Started }), "", ""},
		"shim syncs the disk":             {inCall(step.StopContainer, withShim(syncing)), ShimUnresponsive, "ending the shim does not help"},
		"shim syncs a saturated disk":     {inCall(step.StopContainer, withShim(syncing), withProcesses(syncing.Process), pressure(90, nil)), DiskSaturated, "waits for the disk"},
		"NFS file lock":                   {inCall(step.InitContainer, withProcesses(inApp(asleepIn("nfs4_retry_setlk nfs4_proc_lock nfs_flock", long)))), "", ""},
		"PID 1 waits for a child that frees memory": {inCall(step.StopContainer, withProcesses(
			inApp(asleepIn("do_wait zap_pid_ns_processes do_exit", long)).but(dying), inApp(running.Threads).but(func(p *Process) { p.PID++ }),
		)), "", ""},
		"runtime fails its lists": {inCall(step.KubeletWait, func(s *Snapshot) { s.Node.Runtime.Down, s.Node.Runtime.Refuses = "too large", true }), RuntimeDown, "answers: too large"},
		"plugin beside a pull":    {inCall(step.PullImage, withProcesses(plugin)), "", ""},

		"runc waits for a hook": {inCall(step.StartContainer, withProcesses(runc, Process{PID: 1007, Name: "runc", Role: AsOCIRuntime, Depth: 1}, Process{PID: 1008, Name: "gpu-hook", Role: AsOCIRuntime, Depth: 1})), OCIRuntimeHung, "runc (create) is waiting for its child gpu-hook"},
		"runc for a pod that never restarts": {inCall(step.StartContainer, withProcesses(runc), func(s *Snapshot) {
			s.API = &corev1.Pod{Spec: corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever}}
		}), OCIRuntimeHung, "fails for good"},
		"runc for another container":  {inCall(step.StartContainer, withProcesses(runc.but(func(p *Process) { p.ContainerID = "c2" }))), "", ""},
		"wrapper that became another": {inCall(step.StartContainer, withProcesses(runc.but(func(p *Process) { p.Verb = "" }))), OCIRuntimeHung, "runc has not returned"},
		"daemon that a hook left":     {inCall(step.StartContainer, withProcesses(runc.but(func(p *Process) { p.Verb, p.Started = "", probedAt.Add(-time.Hour) }))), "", ""},

		"shim is silent":         {inCall(step.StopContainer, withShim(Shim{Unanswered: "Connect", Silent: 2 * time.Second})), ShimUnresponsive, "has not answered Connect for 2s"},
		"shim was just asked":    {inCall(step.StopContainer, withShim(Shim{Unanswered: "Connect", Silent: time.Second})), "", ""},
		"shim lacks a processor": {inCall(step.StopContainer, withShim(Shim{Unanswered: "Connect", Silent: 5 * time.Second, Process: running})), "", ""},
		"shim waits for runc":    {inCall(step.StartContainer, withShim(Shim{Unanswered: "State", Silent: long, Runs: runc.ref()}), withProcesses(runc)), OCIRuntimeHung, "runc"},
		"old shim waits for another container's runc": {inCall(step.StopContainer, withShim(Shim{Unanswered: "Connect", Silent: long, Runs: runc.ref()}),
			withProcesses(runc.but(func(p *Process) { p.ContainerID = "c2" }))), OCIRuntimeHung, "runc (create)"},
		"old shim's runc holds up statistics": {inCall("ListContainerStats", wholeNode, withShim(Shim{Unanswered: "Connect", Silent: long, Runs: runc.ref()})),
			ShimUnresponsive, "crilens explain other/guilty"},
		"shim holds up statistics": {inCall("ListContainerStats", wholeNode, withShim(Shim{Process: Process{Stopped: true}})), ShimUnresponsive, "the shim of pod other/guilty"},
		"shim beside a list":       {inCall(step.ListPodSandbox, wholeNode, withShim(Shim{Process: Process{Stopped: true}})), "", ""},

		"hook on dead NFS":              {inCall(step.PostStartHook, hook, withProcesses(inApp(nfs))), MountBlocked, "ls in container app is blocked on a filesystem (NFS)"},
		"hook on busy NFS":              {inCall(step.PostStartHook, hook, withProcesses(inApp(asleepIn("rpc_wait_bit_killable", time.Second)))), "", ""},
		"hook beside a blocked program": {inCall(step.PostStartHook, hook, withProcesses(inApp(nfs).but(func(p *Process) { p.Main = true }))), "", ""},
		"dead SMB":                      {inCall(step.StopContainer, withProcesses(inApp(asleepIn("wait_for_response cifs_send_recv", long)))), MountBlocked, "(SMB)"},
		"dead CephFS":                   {inCall(step.StopContainer, withProcesses(inApp(asleepIn("ceph_mdsc_wait_request", long)))), MountBlocked, "(CephFS)"},
		"idle FUSE daemon":              {inCall(step.StopContainer, withProcesses(inApp(asleepIn("fuse_dev_do_read fuse_dev_read", long)))), "", ""},
		"frozen filesystem":             {inCall(step.StopContainer, withProcesses(inApp(asleepIn("percpu_rwsem_wait __percpu_down_read mnt_want_write", long)))), MountBlocked, "a frozen filesystem"},
		"move between cgroups":          {inCall(step.StopContainer, withProcesses(inApp(asleepIn("percpu_rwsem_wait cgroup_procs_write vfs_write", long)))), "", ""},
		"kubelet's thread during a pull": {inCall(step.PullImage, func(s *Snapshot) {
			s.Host.Blocked = []BlockedThread{{Role: AsKubelet, Thread: nfs[0]}}
		}), "", ""},

		"frozen under cgroup v2":   {inCall(step.StopContainer, withProcesses(frozen)), CgroupFrozen, "container app is frozen and cannot act on SIGTERM"},
		"another container frozen": {inCall(step.StopContainer, withProcesses(frozen.but(func(p *Process) { p.ContainerID = "c2" }))), "", ""},
		"stuck in a driver":        {inCall(step.StopContainer, withProcesses(inApp(asleepIn("os_acquire_rwlock_write", long)).but(dying))), ProcessUnkillable, "os_acquire_rwlock_write"},
		"exits slowly":             {inCall(step.StopContainer, withProcesses(inApp(running.Threads).but(dying))), "", ""},
		"deaf within the grace":    {inCall(step.StopContainer, withProcesses(deaf), func(s *Snapshot) { s.Granted = time.Hour }), SigtermIgnored, "does not handle SIGTERM"},
		"deaf after the grace":     {inCall(step.StopContainer, withProcesses(deaf)), "", ""},

		"relabelling": {inCall(step.CreateContainer, func(s *Snapshot) {
			s.Host.Walk = &FileWalk{Volume: "data", Files: 50, Since: s.Since}
		}), RuntimeFileWalk, "every file of volume data"},
		"a file or two": {inCall(step.CreateContainer, func(s *Snapshot) { s.Host.Walk = &FileWalk{Files: 2, Since: s.Since} }), "", ""},

		"saturated disk":       {inCall(step.CreateContainer, pressure(80, fsync)), DiskSaturated, "some 80%"},
		"pressure elsewhere":   {inCall(step.CreateContainer, pressure(80, nil)), "", ""},
		"an ordinary fsync":    {inCall(step.CreateContainer, pressure(3, fsync)), "", ""},
		"pressure and a hook":  {inCall(step.PostStartHook, pressure(80, fsync)), "", ""},
		"runtime is silent":    {inCall(step.KubeletWait, waiting, silentKubelet, silentRuntime), RuntimeStalled, "list call for 5s"},
		"runtime is starved":   {inCall(step.KubeletWait, waiting, silentKubelet, silentRuntime, pressure(0, running.Threads)), "", ""},
		"kubelet is silent":    {inCall(step.KubeletWait, waiting, silentKubelet), KubeletStalled, "1m ago"},
		"kubelet made a call":  {inCall(step.CreateContainer, silentKubelet), "", ""},
		"kubelet is not heard": {inCall(step.KubeletWait, waiting, silentKubelet, func(s *Snapshot) { s.Node.Proxied = false }), "", ""},

		"three like failures":        {inCall(step.RunPodSandbox, failing("containerd", 3, "open /run/flannel/subnet.env: no such file")), RetryLoop, "3 times in a row: open <path>"},
		"a long error keeps its end": {inCall(step.RunPodSandbox, failing("containerd", 3, strings.Repeat("failed to start: ", 40)+"no space left")), RetryLoop, "start: no space left[{"},
		"name is reserved":           {inCall(step.RunPodSandbox, failing("containerd", 3, `failed to reserve sandbox name "x": name "x" is reserved for "y"`)), RetryLoop, "still at work on an earlier RunPodSandbox"},
		"a pod quotes that":          {inCall(step.RunPodSandbox, failing("containerd", 3, `failed to write sysctl = "name is reserved"`)), RetryLoop, "3 times in a row"},
		"two failures":               {inCall(step.RunPodSandbox, failing("containerd", 2, "no address left")), "", ""},
		"CRI-O at the network":       {inCall(step.RunPodSandbox, failing(criO, 1, fmt.Sprintf(stage, "sandbox network creation"))), CNIHung, "CRI-O says"},
		"CRI-O at the runtime":       {inCall(step.CreateContainer, failing(criO, 1, fmt.Sprintf(stage, "container runtime creation"))), OCIRuntimeHung, "CRI-O says"},
		"CRI-O at the volumes":       {inCall(step.CreateContainer, failing(criO, 1, fmt.Sprintf(stage, "container volume configuration"))), RetryLoop, "stage of container volume configuration"},
		"a pod quotes CRI-O":         {inCall(step.CreateContainer, failing("containerd", 1, fmt.Sprintf(stage, "sandbox network creation"))), "", ""},
	} {
		cause := firstProven(c.seen)
		if all := fmt.Sprint(cause.Summary, cause.Evidence, cause.OperatorAdvice); cause.Code != c.code || !strings.Contains(all, c.says) {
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
		withShim(Shim{Process: Process{Name: "shim"}, Version: 3, Tasks: []Task{{"c1", "stopped", 1007, probedAt.Add(-time.Minute)}}}),
		withProcesses(Process{PID: 1005, Name: "shim", Role: AsShim, Started: probedAt}, inApp(threads).but(func(p *Process) { p.Depth, p.Started = 1, probedAt })))
	s.Node.Runtime.Listed = probedAt
	var got []string
	for _, fact := range Seen(s)[4:] { // after the runtime's lists and the call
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

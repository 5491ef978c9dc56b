package diagnose

import (
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// proveRuntimeBlocked explains a call whose goroutine in the runtime stands still.
func proveRuntimeBlocked(s evidence.Snapshot) (Cause, bool) {
	// A CNI plugin or an OCI runtime that is at work has a cause of its own once it hangs.
	if slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
		return p.Head && (p.Role == evidence.AsCNIPlugin || p.Role == evidence.AsOCIRuntime)
	}) {
		return Cause{}, false
	}
	for _, method := range callsOf(s) {
		for _, t := range trails(s, s.Work, evidence.AsRuntime) {
			if !heldUp(s, s.Node.Host.Runtime, t.own) || !t.own[0].In(")."+string(method)) || waitsByDesign(s, method, t.own) {
				continue
			}
			cause := blockedIn(s, "the runtime", t)
			if t.all().last().CallsShim() {
				cause = inShim(s, t, cause)
			}
			if s.MayHide(method) {
				cause.Step = method
			}
			return cause, true
		}
	}
	return Cause{}, false
}

// heldUp reports whether a daemon's goroutines have stood for longer than a shortage of CPU explains, in the daemon or
// in a program that works for the pod.
func heldUp(s evidence.Snapshot, daemon evidence.Process, list goroutines) bool {
	patience := hangsAfter
	short := func(p evidence.Process) bool { return p.Role != evidence.InContainer && shareOf(p).short() }
	if short(daemon) || slices.ContainsFunc(s.Host.Processes, short) {
		patience = starvedFor
	}
	return !slices.ContainsFunc(list, func(g evidence.Goroutine) bool { return g.Still < patience })
}

// callsOf returns the CRI methods that the step is waiting for. Without the proxy, the kubelet's stacks show them.
func callsOf(s evidence.Snapshot) (methods []step.Name) {
	switch {
	case s.Call.IsZero():
		for _, g := range s.Work {
			if method := criCall(g); method != "" && !g.Holds && g.Still >= hangsAfter && !s.NoCall() {
				methods = append(methods, method)
			}
		}
		return methods
	case s.Node.Now.Sub(s.Call) < hangsAfter:
		return nil
	case s.Step.Is(step.Hook):
		return []step.Name{step.ExecSync}
	}
	return []step.Name{s.Step}
}

// waitsByDesign reports whether the goroutines wait for the workload or a registry, whose progress no stack shows.
func waitsByDesign(s evidence.Snapshot, method step.Name, own goroutines) bool {
	switch g, runtime := own.last(), s.Node.Runtime.Profile(); {
	case inLockOrSyscall(g):
		return g.In("os/exec.(*Cmd).Wait") && functionOf(g).In(runtime.AwaitsExec...)
	case g.Pauses(), method == step.PullImage, own.in(").PullImage"):
		return true
	case method == step.ExecSync:
		return !g.In("drainExecSyncIO") && (!g.CallsShim() || g.In(").Wait"))
	case g.In(runtime.AwaitsExit...):
		// The runtime counts the grace period from the signal, which may have been held up.
		notKilled := slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
			return p.Head && p.Main && p.Dying == 0 && s.Concerns(p.ContainerID)
		})
		return s.Call.IsZero() || s.Node.Now.Sub(s.Call) < s.Granted+hangsAfter || notKilled && g.Still < s.Granted+hangsAfter
	}
	return false
}

// inShim follows the runtime's call into the pod's shim.
func inShim(s evidence.Snapshot, call trail, c Cause) Cause {
	c.Culprit = ""
	for _, t := range trails(s, s.Work, evidence.AsShim) {
		if end := t.all().last(); t.stands() {
			what, _ := awaited(s, end)
			c.Summary, c.Evidence = c.Summary+", which waits for "+what, nil
			c.OperatorAdvice = "search the runtime's bug reports for " + functionOf(end).Short() + "; a restart of the runtime leaves the shim as it is. Print the stacks"
			t.own = append(call.all(), t.own...)
			return c.along(s, t.path(s))
		}
	}
	return c
}

// proveKubeletBlocked explains a pod whose goroutine in the kubelet stands still, outside any call to the runtime.
func proveKubeletBlocked(s evidence.Snapshot) (Cause, bool) {
	if s.Pod.UID == "" || !s.Step.Is(step.Lifecycle) {
		return Cause{}, false
	}
	for _, t := range kubeletTrails(s) {
		awaited := t.own
		if t.loop {
			awaited = t.behind // the pod's own goroutine may poll meanwhile
		}
		if heldUp(s, s.Node.Host.Kubelet, awaited) && (t.loop || !kubeletWaitsByDesign(awaited.last())) {
			return blockedIn(s, "the kubelet", t), true
		}
	}
	return Cause{}, false
}

// patient has the kubelet's functions that wait for the workload, or for their turn to pull.
var patient = []string{
	"lifecycle.(*handlerRunner).", ").executePreStopHook", "(*terminationOrdering).waitForTurn",
	"ImagePuller).", "(*imageManager).pullImage", "(*imageManager).EnsureImageExists",
}

func kubeletWaitsByDesign(g evidence.Goroutine) bool {
	return g.Idle() || g.Pauses() || g.In(").GetNewerThan") || criCall(g) != "" || functionOf(g).In(patient...) && !inLockOrSyscall(g)
}

// places, like the runtime's own, pairs parts of the names of functions with plain words. They only word a cause: a
// function that is not listed is found all the same, and takes the words of its nearest caller that is.
var places = [][2]string{
	// The kubelet.
	{"HostsFile", "writing the pod's hosts file"},
	{"/volume/util/subpath.", "preparing a subPath"},
	{"kubelet.makeMounts", "preparing the container's mounts"},
	{".makeEnvironmentVariables", "looking up the container's environment"},
	{"/kubelet/network/dns.", "reading the DNS settings"},
	{".getPullSecretsForPod", "fetching the pod's pull secrets"},
	{"/pkg/credentialprovider", "looking up the registry's credentials"},
	{"/kubelet/images.", "getting the image"},
	{".generateContainerConfig", "preparing the container's configuration"},
	{"TerminationMessage", "reading a container's termination message"},
	{"/kubelet/logs.", "cleaning up a container's logs"},
	{"/kubelet/checkpointmanager.", "saving its state to disk"},
	{"/kubelet/cm/dra", "handling the pod's resource claims"},
	{"/kubelet/cm/devicemanager.", "allocating devices"},
	{"/kubelet/cm.(*podContainerManagerImpl)", "managing the pod's cgroup"},
	{"/kubelet/container.(*cache).GetNewerThan", "getting the pod's status from its last relist (PLEG)"},
	{"/kubelet/status.", "updating the pod's status"},
	{".GenerateMountVolumeFunc", "mounting a volume"},
	{".GenerateUnmount", "unmounting a volume"},
	{"/operationexecutor.", "working on a volume"},
	{").startContainer", "starting a container"},
	{").killContainer", "stopping a container"},
	{").createPodSandbox", "making the pod's sandbox"},
	{").HandlePodAdditions", "admitting a pod"},
	{").HandlePodCleanups", "cleaning up after deleted pods"},
	{").SyncTerminatingPod", "stopping the pod"},
	{").SyncTerminatedPod", "cleaning up after the pod"},
	{").SyncPod", "setting up the pod"},

	// Any runtime.
	{"/mount.", "mounting or unmounting a filesystem"},
	{"/nri", "consulting its NRI plugins"},
	{").RunPodSandbox", "making the pod's sandbox"},
	{").StopPodSandbox", "stopping the pod's sandbox"},
	{").RemovePodSandbox", "removing the pod's sandbox"},
	{").CreateContainer", "creating the container"},
	{").StartContainer", "starting the container"},
	{").StopContainer", "stopping the container"},
	{").RemoveContainer", "removing the container"},
	{").PullImage", "pulling the image"},
	{").ExecSync", "running a command in the container"},
}

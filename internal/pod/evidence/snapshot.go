// Package evidence has the plain types that the timeline and the collectors fill in, and the causes read. Its methods only
// look things up: what the evidence proves is for the causes to say.
package evidence

import (
	"cmp"
	"net"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// InspectionLimit is how long the collectors of one inspection take at most, unless the node is short of CPU.
const InspectionLimit = 2300 * time.Millisecond

// HangsAfter is how long a wait must have lasted to be called a hang. What is merely slow moves on sooner.
const HangsAfter = 1500 * time.Millisecond

// Inspection is one round of the collectors, over all the steps that need explaining.
type Inspection struct {
	Node *Node
	// Steps all point at Node.
	Steps []Snapshot
	// Unready are the running pods that are not Ready. There are none unless somebody is asking.
	Unready []*corev1.Pod
}

// NeedsExplaining reports whether any step is worth the costly collectors.
func (in Inspection) NeedsExplaining() bool {
	return slices.ContainsFunc(in.Steps, func(s Snapshot) bool { return !s.SkipCostlyCollectors })
}

// Activity is what an inspection showed a pod to be doing.
type Activity struct {
	// Step is the step that the evidence shows the pod to be in, and Since when it began; either may be unset. They
	// name a wait for which no call was seen.
	Step  step.Name
	Since time.Time
	// Explained is set if the evidence shows why the step goes on, and Expected if that is no fault to report.
	Explained, Expected bool
	// Stalled is set if the step's progress has stopped, and Faulted if no attempt can succeed until a fault is mended.
	Stalled, Faulted bool
	// Guessed is set if nothing shows that the pod is in the step, or held up at all.
	Guessed bool
	// Stages has what was seen of the pod's running containers.
	Stages Stages
}

// A Stage is how far the kubelet has come with a running container, as its goroutines or the container's processes
// show. The spec says only that there is a hook, and not when it begins or ends.
type Stage int

// The stages, in order.
const (
	StageUnseen Stage = iota
	InPostStart
	PastPostStart
	// StopNotBegun is a container of a deleted pod that the kubelet has not turned to.
	StopNotBegun
	InPreStop
	// PastPreStop is a container that may yet wait for its turn, as a sidecar does.
	PastPreStop
	// Signalled is a container that the runtime has been asked to stop.
	Signalled
)

// Stages has containers' stages by their IDs.
type Stages map[string]Stage

// Snapshot is all that is known about one step at one moment.
type Snapshot struct {
	Subject
	Node *Node

	Host    Host    // the processes that work for the pod, and its shim
	Pull    Pull    // the image that the pod is waiting for
	Volumes Volumes // the pod's volumes in the kubelet's directory
	Busy    Busy    // what holds a mount that is in the step's way
	Limits  Limits  // the pod's cgroup
	// Providers are the credential providers for the images that the pod needs next.
	Providers []ProviderUse
	// Allocated is the pod's resource claims as the API server has them, and Recorded as the kubelet does, from just before
	// it has them prepared until they are released.
	Allocated, Recorded []DeviceClaim
	// Work is the goroutines of the kubelet, the runtime and a shim that work for the pod. Each is followed by those
	// that it waits for.
	Work []Goroutine
	// Quotes are what the kubelet, the runtime and the kernel have logged of the pod, the most telling first.
	Quotes []Quote
	// Events are the kubelet's on the pod, oldest first. A node may not read them.
	Events []Event `json:"-"`
}

// LoopsAfter is how many attempts must fail alike, in a row, to be a loop.
const LoopsAfter = 3

// PodRef names a pod. UID is the one that the runtime knows, which for a static pod is its config hash.
type PodRef struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	UID       string `json:"uid"`
}

func (p PodRef) String() string { return p.Namespace + "/" + p.Name }

// Subject is a step that needs explaining, as the timeline knows it.
type Subject struct {
	// Pod is zero for a call that concerns the whole node, such as ListContainerStats.
	Pod PodRef
	// API is the API server's copy of the pod, without environment, arguments and most metadata; nil if there is none.
	API *corev1.Pod
	// Claims has the PersistentVolume behind each of the pod's volumes that is a claim, where it is known.
	Claims map[string]PersistentVolume
	// Deleting is set once the pod has been deleted, with or without force.
	Deleting bool
	// Stages are those that earlier inspections have seen.
	Stages Stages
	// Stopped has the IDs of the containers that the kubelet was seen to stop.
	Stopped []string
	// PullStall is the pod's enforce.pullStall, or zero.
	PullStall time.Duration

	Step step.Name
	// Hidden are the steps that may be going on behind Step. There are none while the kubelet's calls are seen;
	// otherwise Step is inferred from the pod's status.
	Hidden []step.Name
	Since  time.Time // the start of the first attempt
	// StartUnknown is set when that start was not witnessed.
	StartUnknown bool
	// Call is when the attempt in flight began; zero between attempts, and in a wait that is no call.
	Call time.Time
	// NoCRICallSince is set only in a wait.
	NoCRICallSince time.Time
	// Granted is the time that the step may take by design: a grace period, a probe's timeout or a declared sleep.
	Granted time.Duration

	// Container is the one that the step is about, or in a wait the next to be started. Either ID may be empty.
	Container, ContainerID, SandboxID string
	// Image is the one being pulled, or in a wait that of the next container, if that is yet to be created.
	Image string
	// Executable is the name of the program that an exec hook or probe runs.
	Executable string

	// Repeats counts the latest attempts that failed in the same way, and LastError is the latest failure's text.
	Repeats   int
	LastError string
	// Failure is the call whose failure the pod has not got past. Its Step is empty if there is none.
	Failure Failure
	// SkipCostlyCollectors is set if the last inspection found the step to be no fault, and nobody has asked since.
	SkipCostlyCollectors bool
	// ErrorClass is that of the latest failed attempt.
	ErrorClass step.ErrorClass
	// Abandoned is when an earlier attempt was cut or given up. The runtime may still be working on it.
	Abandoned time.Time
	// Vanished names the containers that left the runtime although the kubelet was not seen to remove them.
	Vanished []string
}

// Failure is a call that did not succeed.
type Failure struct {
	Step    step.Name
	Image   string
	Outcome step.Outcome
	// Error is empty if only the pod's status tells of the failure. ExitCode is that of a hook.
	Error    string
	ExitCode int32
	At       time.Time
	Took     time.Duration
}

// Node is what is known about the whole node. Snapshots of one moment share it and do not change it.
type Node struct {
	Now time.Time
	// APIStale is set while the API server is away, so that its copies of pods may be out of date.
	APIStale bool
	// Pulls are the PullImage calls in flight, oldest first.
	Pulls   []PullCall
	Runtime Runtime
	Kubelet Kubelet
	Lease   Lease
	Host    NodeHost
	Systemd Systemd
	Plugins []Plugin
	Drivers Drivers
	Stacks  Stacks
	Logs    Logs
	// Pods has the node's pods by their UIDs, for a wait that leads to one.
	Pods map[string]NodePod
	// Resources has the filesystems, and whatever else a step may lack.
	Resources []Resource
	// Sockets is for the containers of Inspection.Unready, by their IDs in the API.
	Sockets map[string]Sockets
	// Limits is for those pods too, by their UIDs.
	Limits map[string]Limits `json:"-"`
	// Downloads is the previous inspection's until the collector of pulls replaces it.
	Downloads Downloads
}

// NodePod is any pod of the node.
type NodePod struct {
	// API is as in Subject, and not nil.
	API *corev1.Pod
	// Cause is the summary of the cause that stands for it, if one does.
	Cause string
}

// PullCall is a PullImage call in flight.
type PullCall struct {
	Pod   PodRef
	Image string
	Since time.Time
}

// Kubelet is the kubelet's process. PID is zero when none was found.
type Kubelet struct {
	PID     int
	RootDir string
	// Exited is when the kubelet was seen to end, if no other has been found since.
	Exited time.Time `json:",omitzero"`
	// Minor is the 35 of version 1.35, or zero if that is not known.
	Minor uint
	// PullLimit is what its flags and config files say.
	PullLimit PullLimit
	// ProviderConfig describes its image credential providers, and ProviderDir has their programs. Both may be empty.
	ProviderConfig, ProviderDir string
	// LastRelist is when it last listed sandboxes through a relay, which a working kubelet does every second. It is zero
	// while the kubelet does not come through one.
	LastRelist time.Time
}

// AtLeast reports whether the kubelet is known to be of version 1.minor, or newer.
func (k Kubelet) AtLeast(minor uint) bool { return k.Minor >= minor }

// CancelsOnDelete reports whether the kubelet ends the calls of a pod's start when that is deleted.
func (k Kubelet) CancelsOnDelete() bool { return k.AtLeast(38) }

// InRuntime returns what the runtime holds of the pod, which may be nothing.
func (s Snapshot) InRuntime() RuntimePod {
	return *cmp.Or(s.Node.Runtime.Pods[s.Pod.UID], &RuntimePod{Pod: s.Pod})
}

// Age is how long the step has run, over all attempts.
func (s Snapshot) Age() time.Duration { return s.Node.Now.Sub(s.Since) }

// ContainerName is empty for a sandbox, and for a container that the runtime does not list.
func (s Snapshot) ContainerName(id string) string {
	name := s.InRuntime().NameOf(id)
	if name == "" && id == s.ContainerID {
		return s.Container
	}
	return name
}

// MayHide reports whether the pod can be in one of the steps although no call shows that.
func (s Subject) MayHide(steps ...step.Name) bool {
	return slices.ContainsFunc(steps, func(name step.Name) bool { return slices.Contains(s.Hidden, name) })
}

// MayWaitForVolumes reports whether the step is one in which the kubelet sets up or releases volumes and claims.
func (s Subject) MayWaitForVolumes() bool {
	return s.Step == step.VolumeSetup || s.Step == step.VolumeTeardown || s.Step == step.KubeletWait
}

// MayBeIn reports whether the pod can be in one of the steps. What a KubeletWait is for is not known.
func (s Subject) MayBeIn(steps ...step.Name) bool {
	return s.Step == step.KubeletWait || slices.Contains(steps, s.Step) || s.MayHide(steps...)
}

// NoCall reports whether the step is known to have no call in flight.
func (s Subject) NoCall() bool { return s.Call.IsZero() && len(s.Hidden) == 0 }

// Stopping reports whether the pod's containers can be what the step waits to see gone.
func (s Subject) Stopping() bool {
	return s.Step.Is(step.Stops|step.Removes) && !s.Step.Is(step.Hook) || s.Deleting && s.MayBeIn(step.StopContainer)
}

// Concerns reports whether the step is about the given container, or about none in particular.
func (s Snapshot) Concerns(containerID string) bool {
	switch {
	case containerID == "" || s.Deleting && s.MayHide(step.StopContainer):
		return true
	case s.ContainerID != "":
		return s.ContainerID == containerID
	}
	return s.Container == "" || s.Container == s.ContainerName(containerID)
}

// Awaits reports whether the step cannot end until a process inside a container gets on.
func (s Snapshot) Awaits(p Process) bool {
	if !s.Concerns(p.ContainerID) {
		return false
	}
	switch s.Step {
	case step.PostStartHook, step.PreStopHook, step.ExecSync:
		return !p.Main || s.Hook().HTTPGet != nil // an HTTP hook waits for the container itself
	case step.InitContainer:
		return true
	}
	return s.Stopping()
}

// Hook returns the hook that the step runs; zero if it is none, or its spec is not known.
func (s Subject) Hook() corev1.LifecycleHandler {
	hooks := HooksOf(SpecOf(s.API, s.Container))
	hook := map[step.Name]*corev1.LifecycleHandler{step.PostStartHook: hooks.PostStart, step.PreStopHook: hooks.PreStop}[s.Step]
	return *cmp.Or(hook, &corev1.LifecycleHandler{})
}

// Dials returns the HOST:PORT to which the step's own call is known to go, if it is an HTTP hook or a pull. A hook has no host.
func (s Subject) Dials() string {
	if get := s.Hook().HTTPGet; get != nil {
		return ":" + strconv.Itoa(int(PortOf(SpecOf(s.API, s.Container), get.Port)))
	}
	if s.Step != step.PullImage {
		return ""
	}
	host := RegistryOf(s.Image)
	if _, _, err := net.SplitHostPort(host); err != nil && host != "" {
		return host + ":443"
	}
	return host
}

// CallKey stands for that call in a graph of waits.
func (s Subject) CallKey() waitfor.Key {
	return waitfor.Key{Kind: waitfor.Call, ID: s.Pod.UID + " " + string(s.Step)}
}

// AsksEveryShim reports whether the step is a call for the whole node that one pod's shim can hold up.
func (s Subject) AsksEveryShim() bool { return s.Pod == PodRef{} && s.Step.AsksEveryShim() }

// Lease is the node's Lease, the kubelet's heartbeat in the API server. It is zero unless it was read just now.
type Lease struct {
	Name string
	// Renewed is the time that the kubelet wrote into it, and so is by this node's clock.
	Renewed time.Time
	// Interval is how often the kubelet should renew it.
	Interval time.Duration
	// Unrenewed is for how long it had not been renewed when it was read. An outage of the API server that crilens saw
	// does not count.
	Unrenewed time.Duration
}

// find returns the first element that fits, or else a zero one.
func find[T any](list []T, fits func(T) bool) (first T) {
	if i := slices.IndexFunc(list, fits); i >= 0 {
		return list[i]
	}
	return first
}

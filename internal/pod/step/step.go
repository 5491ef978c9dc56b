// Package step is the vocabulary that the config, events, spans, metrics and the command line share.
package step

import (
	"slices"
	"strings"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Name is a CRI method, or one of the waits between calls.
type Name string

// The CRI methods that other code names. Any other method is a step under its own name.
const (
	RunPodSandbox    Name = "RunPodSandbox"
	StopPodSandbox   Name = "StopPodSandbox"
	RemovePodSandbox Name = "RemovePodSandbox"
	PullImage        Name = "PullImage"
	CreateContainer  Name = "CreateContainer"
	StartContainer   Name = "StartContainer"
	StopContainer    Name = "StopContainer"
	RemoveContainer  Name = "RemoveContainer"
	ExecSync         Name = "ExecSync"
	ListPodSandbox   Name = "ListPodSandbox"
	// GetContainerEvents is the one call that is meant never to end.
	GetContainerEvents Name = "GetContainerEvents"
	// Other stands for every method that this build does not know, so that no caller can add names.
	Other Name = "Other"
)

// The steps that are not CRI methods.
const (
	PostStartHook  Name = "PostStartHook"
	PreStopHook    Name = "PreStopHook"
	VolumeSetup    Name = "VolumeSetup"
	VolumeTeardown Name = "VolumeTeardown"
	PullQueue      Name = "PullQueue"
	InitContainer  Name = "InitContainer"
	KubeletWait    Name = "KubeletWait"
	// Scheduling and Readiness open and close a pod's start.
	Scheduling Name = "Scheduling"
	Readiness  Name = "Readiness"
)

// Known lists the CRI methods that this build knows and the steps that are none, sorted.
func Known() []Name {
	names := With(Wait | Hook)
	for _, m := range slices.Concat(cri.RuntimeService_ServiceDesc.Methods, cri.ImageService_ServiceDesc.Methods) {
		names = append(names, Name(m.MethodName))
	}
	for _, s := range slices.Concat(cri.RuntimeService_ServiceDesc.Streams, cri.ImageService_ServiceDesc.Streams) {
		names = append(names, Name(s.StreamName))
	}
	slices.Sort(names)
	return names
}

// Relists reports whether the call is that with which the kubelet lists the sandboxes every second.
func (n Name) Relists() bool { return n == ListPodSandbox || n == "StreamPodSandboxes" }

// AsksEveryShim reports whether the call, made for the whole node, waits for the shim of each pod.
func (n Name) AsksEveryShim() bool {
	return strings.HasSuffix(string(n), "Stats") || strings.HasSuffix(string(n), "Metrics")
}

// Outcome is how a step ended.
type Outcome string

// For a call, the outcome is the one that its caller got.
const (
	OK       Outcome = "ok"
	Error    Outcome = "error"
	Canceled Outcome = "canceled"
	Timeout  Outcome = "timeout"
	Cut      Outcome = "cut"
)

// Abandoned reports whether the caller left before the runtime answered, so that the runtime may still be at work.
func (o Outcome) Abandoned() bool { return o == Canceled || o == Timeout || o == Cut }

// ID tells one step of one pod, with all its attempts, from any other. It outlasts a reload.
type ID string

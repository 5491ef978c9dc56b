package diagnose

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestNodeExhausted(t *testing.T) {
	const noSpace, tooMany, noAddress = "mkdir: no space left on device", "pipe2: too many open files", "no IP addresses available in range set"
	type change = func(*evidence.Snapshot)
	var (
		has = func(kind evidence.ResourceKind, scope evidence.Scope, used, total int64) change {
			return func(s *evidence.Snapshot) {
				s.Node.Resources = append(s.Node.Resources, evidence.Resource{Kind: kind, Scopes: []evidence.Scope{scope}, Path: "/host", Used: used, Total: total})
			}
		}
		full = func(scope evidence.Scope) change { return has(evidence.Space, scope, 1<<30, 1<<30) }
		ext4 = func(left int64) change {
			return func(s *evidence.Snapshot) {
				has(evidence.Space, evidence.RuntimeRoot, 100<<30-left, 100<<30)(s)
				s.Node.Resources[0].Reserved = left
			}
		}
		fails = func(name step.Name, text string, changes ...change) evidence.Snapshot {
			s := inWait(name, changes...)
			s.Failure = evidence.Failure{Step: name, Outcome: step.Error, Error: text, At: probedAt}
			return s
		}
		leases = func(ages ...time.Duration) change {
			return func(s *evidence.Snapshot) {
				has(evidence.Addresses, evidence.OfNode, 253, 253)(s)
				for i, age := range ages {
					r := &s.Node.Resources[0]
					r.Unlisted = append(r.Unlisted, evidence.AddressLease{SandboxID: fmt.Sprintf("%064x", i), Since: probedAt.Add(-age)})
				}
			}
		}
		old      = make([]time.Duration, 250)
		seen     = func(s *evidence.Snapshot) { s.Host.At = probedAt }
		noProxy  = func(s *evidence.Snapshot) { s.Hidden = step.With(step.Lifecycle) }
		unmade   = func(s *evidence.Snapshot) { s.Node.Runtime.Pods, s.API.Status = nil, corev1.PodStatus{} }
		onHost   = func(s *evidence.Snapshot) { s.API.Spec.HostNetwork = true }
		backsOff = func(s *evidence.Snapshot) {
			s.Container, s.API.Status.ContainerStatuses[0].State = "app", corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff"}}
		}
	)
	for i := range old {
		old[i] = time.Hour
	}
	for name, c := range map[string]struct {
		s    evidence.Snapshot
		says string // empty if the node is not to be blamed
	}{
		"a pull onto a full disk":     {fails(step.PullImage, noSpace, full(evidence.RuntimeRoot)), "no space left for the runtime's images"},
		"the error alone":             {fails(step.PullImage, noSpace, has(evidence.Space, evidence.RuntimeRoot, 1<<29, 1<<30)), ""},
		"another error":               {fails(step.PullImage, "404 Not Found", full(evidence.RuntimeRoot), backsOff), ""},
		"a disk that a pull leaves":   {fails(step.PullImage, noSpace, full(evidence.PodLogs), full(evidence.RuntimeState)), ""},
		"a hook's own volume":         {fails(step.PostStartHook, noSpace, full(evidence.RuntimeRoot)), ""},
		"root has its reserve":        {fails(step.PullImage, noSpace, ext4(5<<30)), ""},
		"root has used its reserve":   {fails(step.PullImage, noSpace, ext4(16<<20)), "no space left"},
		"inodes":                      {fails(step.RunPodSandbox, noSpace, has(evidence.Inodes, evidence.RuntimeState, 997, 1000)), "inodes left for the runtime's state (997 of 1000"},
		"watches":                     {fails(step.StartContainer, noSpace, has(evidence.InotifyWatches, evidence.OfNode, 8192, 8192)), "no inotify watches left"},
		"a pull watches nothing":      {fails(step.PullImage, noSpace, has(evidence.InotifyWatches, evidence.OfNode, 8192, 8192)), ""},
		"instances, not descriptors":  {fails(step.RunPodSandbox, tooMany, has(evidence.Descriptors, evidence.OfRuntime, 90, 1024), has(evidence.InotifyInstances, evidence.OfNode, 128, 128)), "no inotify instances left"},
		"the kernel's PIDs":           {fails(step.StopPodSandbox, "fork/exec: resource temporarily unavailable", has(evidence.PIDs, evidence.OfNode, 32768, 32768)), "no PIDs left"},
		"a stop forks in no pod":      {fails(step.StopPodSandbox, "resource temporarily unavailable", has(evidence.PIDs, evidence.OfPods, 99, 99)), ""},
		"new leases are not dead":     {fails(step.RunPodSandbox, noAddress, leases(time.Hour, time.Minute)), "; 1 of the leases"},
		"more than a command holds":   {fails(step.RunPodSandbox, noAddress, leases(old...)), "; 250 of the leases"},
		"a stop with no process left": {inCall(step.StopContainer, seen, full(evidence.RuntimeRoot)), "app has exited"},
		"a stop of what still runs":   {inCall(step.StopContainer, seen, full(evidence.RuntimeRoot), withProcesses(inApp(nil))), ""},
		"a stop that was not seen":    {inCall(step.StopContainer, full(evidence.RuntimeRoot)), ""},
		"a stop writes no log":        {inCall(step.StopContainer, seen, full(evidence.PodLogs)), ""},
		"no directory for the pod":    {inWait(step.KubeletWait, unmade, full(evidence.KubeletRoot)), "cannot make the pod's directories"},
		"no call was made":            {inWait(step.KubeletWait, unmade, leases()), ""},
		"snapshot: no sandbox":        {inWait(step.KubeletWait, noProxy, unmade, leases()), "no pod addresses left"},
		"snapshot: the host's own":    {inWait(step.KubeletWait, noProxy, unmade, onHost, leases()), ""},
		"snapshot: a pull":            {inWait(step.KubeletWait, noProxy, backsOff, full(evidence.RuntimeRoot)), "no image can be pulled"},
	} {
		cause := explainSteadily(t, c.s)
		if blamed := cause.Code == "node-exhausted"; blamed != (c.says != "") || !strings.Contains(cause.Summary, c.says) {
			t.Errorf("%s: want %q, got %+v", name, c.says, cause)
		} else if blamed && (cause.Command == "" || strings.Contains(cause.Summary+cause.Advice, "/host") || len(ExplainNode(c.s.Node)) != 1) {
			t.Errorf("%s: want a command, no path for the pod's users and one cause for the node: %+v", name, cause)
		}
	}
}

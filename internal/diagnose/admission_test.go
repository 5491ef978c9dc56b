package diagnose

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestWhatHoldsUpTheKubelet(t *testing.T) {
	type change = func(*evidence.Snapshot)
	stack := func(functions ...string) evidence.Goroutine {
		g := evidence.Goroutine{Role: evidence.AsKubelet, Still: time.Minute}
		for _, f := range functions {
			g.Frames = append(g.Frames, evidence.Frame{Function: "k8s.io/" + f})
		}
		return g
	}
	var (
		fresh    = func(s *evidence.Snapshot) { s.API.Status, s.Node.Runtime.Pods = corev1.PodStatus{}, nil }
		admitted = func(s *evidence.Snapshot) { s.API.Status.StartTime = &metav1.Time{} }
		deleted  = func(s *evidence.Snapshot) { s.Deleting = true }
		cutOff   = func(s *evidence.Snapshot) {
			s.Node.Lease = evidence.Lease{Name: "n", Renewed: probedAt.Add(-time.Minute), Interval: 10 * time.Second, Unrenewed: time.Minute}
		}
		noProxy = func(s *evidence.Snapshot) { s.Node.Kubelet.LastRelist = time.Time{} }

		allocating = func(s *evidence.Snapshot) {
			g := stack("v1beta1.(*devicePluginClient).Allocate", "cm/devicemanager.(*ManagerImpl).allocateContainerResources", "kubelet.(*Kubelet).syncLoop")
			g.Frames[1].Names = []string{"b.io/gpu"}
			s.Node.Stacks.MainLoop = []evidence.Goroutine{g}
			s.Node.Plugins = []evidence.Plugin{{Kind: evidence.DevicePlugin, Name: "a.io/nic"}, {Kind: evidence.DevicePlugin, Name: "b.io/gpu"}}
		}
		busy = func(s *evidence.Snapshot) {
			s.Work = []evidence.Goroutine{stack("kubelet.(*Kubelet).SyncTerminatingPod", "kubelet.(*podWorkers).podWorkerLoop")}
		}

		needsLogin = func(s *evidence.Snapshot) {
			s.Container, s.Providers = "app", []evidence.ProviderUse{{Provider: "ecr", Image: "reg.io/shop"}}
		}
		providerRuns = func(s *evidence.Snapshot) {
			s.Node.Plugins = []evidence.Plugin{{Kind: evidence.CredentialProvider, Name: "ecr", PID: 7, Process: evidence.Process{PID: 7, Started: s.Since}}}
		}
		failedAfterKill = func(gap time.Duration) change {
			return func(s *evidence.Snapshot) {
				s.Failure = evidence.Failure{Step: step.PullImage, Outcome: step.Error, Error: "401", At: probedAt.Add(-time.Second)}
				s.Providers[0].Killed = []time.Time{s.Failure.At.Add(-gap)}
			}
		}
	)
	for name, test := range map[string]struct {
		changes []change
		code    Code
		says    string
	}{
		"a new pod, cut off":      {[]change{cutOff, fresh}, "kubelet-disconnected", "not heard of the pod"},
		"a deleted pod, cut off":  {[]change{cutOff, deleted}, "kubelet-disconnected", "deletion"},
		"an admitted pod":         {[]change{cutOff, fresh, admitted}, Unknown, ""},
		"one late renewal":        {[]change{cutOff, fresh, func(s *evidence.Snapshot) { s.Node.Lease.Unrenewed = 12 * time.Second }}, Unknown, ""},
		"a stopped kubelet":       {[]change{cutOff, fresh, func(s *evidence.Snapshot) { s.Node.Host.Kubelet.Stopped = true }}, "kubelet-stalled", ""},
		"no kubelet":              {[]change{cutOff, fresh, noProxy}, Unknown, ""},
		"a kubelet that exited":   {[]change{fresh, noProxy, func(s *evidence.Snapshot) { s.Node.Kubelet.Exited = probedAt.Add(-time.Minute) }}, "kubelet-stalled", "is not running"},
		"a kubelet that restarts": {[]change{fresh, noProxy, func(s *evidence.Snapshot) { s.Node.Kubelet.Exited = probedAt.Add(-5 * time.Second) }}, Unknown, ""},
		"a kubelet that starts": {[]change{cutOff, fresh, noProxy, func(s *evidence.Snapshot) {
			s.Node.Host.Kubelet = evidence.Process{PID: 2, Started: probedAt.Add(-30 * time.Second)}
		}}, Unknown, ""},

		"behind Allocate":           {[]change{allocating, fresh}, "device-plugin-hung", "b.io/gpu has not answered Allocate"},
		"deleted behind Allocate":   {[]change{allocating, deleted}, "device-plugin-hung", "b.io/gpu"},
		"admitted before Allocate":  {[]change{allocating, fresh, admitted}, Unknown, ""},
		"stopping beside Allocate":  {[]change{allocating, deleted, busy}, Unknown, ""},
		"a quick Allocate":          {[]change{allocating, fresh, func(s *evidence.Snapshot) { s.Node.Stacks.MainLoop[0].Still = 0 }}, Unknown, ""},
		"Allocate of either plugin": {[]change{allocating, fresh, func(s *evidence.Snapshot) { s.Node.Stacks.MainLoop[0].Frames[1].Names = nil }}, "device-plugin-hung", "a.io/nic or b.io/gpu"},

		"waiting for a login": {[]change{needsLogin, providerRuns}, "credential-provider-hung", "ecr has not answered"},
		"another's provider":  {[]change{needsLogin, providerRuns, func(s *evidence.Snapshot) { s.Providers[0].Provider = "acr" }}, Unknown, ""},
		"busy elsewhere":      {[]change{needsLogin, providerRuns, busy}, Unknown, ""},
		"an idle worker": {[]change{needsLogin, providerRuns, func(s *evidence.Snapshot) {
			s.Work = []evidence.Goroutine{stack("kubelet.(*podWorkers).podWorkerLoop")}
		}}, Unknown, ""},
		"pulled without one": {[]change{needsLogin, failedAfterKill(time.Second)}, "credential-provider-hung", "did not answer within"},
		"a later failure":    {[]change{needsLogin, failedAfterKill(time.Minute)}, "pull-failed", ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := inWait(step.KubeletWait, test.changes...)
			cause, ok := firstProven(only("kubelet-stalled", "kubelet-disconnected", "device-plugin-hung", "credential-provider-hung", "pull-failed"), s)
			if !ok {
				cause.Code = Unknown
			}
			if cause.Code != test.code || !strings.Contains(cause.Summary, test.says) {
				t.Errorf("got %+v", cause)
			}
		})
	}
}

package diagnose

import (
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestSilentSystemdIsBlamedOnlyForPodsThatNeedACgroup(t *testing.T) {
	var (
		unborn   = func(s *evidence.Snapshot) { s.Node.Runtime.Pods = nil }
		noSecret = func(s *evidence.Snapshot) {
			s.Volumes = evidence.Volumes{Began: probedAt, Unready: []evidence.Volume{{Name: "tls", Kind: evidence.SecretVolume, State: evidence.VolumeAbsent}}}
		}
		runc  = withProcesses(evidence.Process{PID: 1006, Name: "runc", Role: evidence.AsOCIRuntime, Head: true, Verb: "create", ContainerID: "c1"})
		about = func(s *evidence.Snapshot) { s.Container = "app" }
	)
	for name, c := range map[string]struct {
		seen evidence.Snapshot
		want Code
	}{
		"new pod":                   {inWait(step.KubeletWait, unborn), "systemd-unresponsive"},
		"missing Secret":            {inWait(step.VolumeSetup, unborn, noSecret), "volume-not-ready"},
		"runc create":               {inCall(step.StartContainer, runc), "systemd-unresponsive"},
		"container has exited":      {inCall(step.StopContainer), "systemd-unresponsive"},
		"container still runs":      {inCall(step.StopContainer, withProcesses(inApp(nil))), Unknown},
		"init container has exited": {inWait(step.InitContainer, about), "systemd-unresponsive"},
		"init container runs":       {inWait(step.InitContainer, about, withProcesses(inApp(nil))), "init-running"},
		"hook":                      {inCall(step.PostStartHook), "hook-hung"},
	} {
		c.seen.Host.At = probedAt
		c.seen.Node.Systemd.Bus = evidence.Daemon{Silent: time.Minute, Process: evidence.Process{PID: 1003, Stopped: true}}
		cause := explainSteadily(t, c.seen)
		if cause.Code != c.want || c.want == "systemd-unresponsive" && cause.Command != "kill -CONT 1003" {
			t.Errorf("%s: got %+v", name, cause)
		}
	}
}

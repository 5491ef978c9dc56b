package diagnose

import (
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestKillMissesAProcessOutsideItsCgroup(t *testing.T) {
	for name, change := range map[string]func(*evidence.Snapshot){
		"":                  func(*evidence.Snapshot) {},
		"in its cgroup":     func(s *evidence.Snapshot) { s.Host.Processes[0].Strayed = false },
		"killed by its PID": func(s *evidence.Snapshot) { s.Host.Processes[0].NamespaceInit = true },
		"within its grace":  func(s *evidence.Snapshot) { s.Granted = time.Hour },
		"not being stopped": func(s *evidence.Snapshot) { s.Step = step.InitContainer },
	} {
		s := evidence.Snapshot{
			Subject: evidence.Subject{Step: step.StopContainer, Call: probedAt.Add(-time.Minute)}, Node: &evidence.Node{Now: probedAt},
			Host: evidence.Host{Processes: []evidence.Process{{PID: 7, Role: evidence.InContainer, Strayed: true}}},
		}
		change(&s)
		if got, ok := proveProcessUnkillable(s); ok != (name == "") {
			t.Errorf("%q: %+v", name, got)
		}
	}
}

package diagnose

import (
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestHookThatHasEndedIsToldFromOneThatRuns(t *testing.T) {
	began := time.Unix(1000, 0)
	main := evidence.Process{Name: "app", Role: evidence.InContainer, ContainerID: "c", Head: true, Main: true}
	orphan := evidence.Process{Name: "tail", Role: evidence.InContainer, ContainerID: "c", Main: true, HoldsExecOutput: true, Started: began}
	hook := evidence.Process{Name: "sh", Role: evidence.InContainer, ContainerID: "c", Head: true, HoldsExecOutput: true, Started: began}
	older := orphan
	older.Started = began.Add(-time.Minute)
	for name, c := range map[string]struct {
		processes []evidence.Process
		want      string
	}{
		"it has ended":                 {[]evidence.Process{main, orphan}, "has ended, but tail keeps its output open"},
		"it runs beside its orphan":    {[]evidence.Process{main, orphan, hook}, "has not returned"},
		"an earlier exec left one":     {[]evidence.Process{main, older}, "has not returned"},
		"its processes cannot be seen": {nil, "has not returned"},
	} {
		s := evidence.Snapshot{Node: &evidence.Node{}, Host: evidence.Host{Processes: c.processes}}
		s.Subject = evidence.Subject{Step: step.PostStartHook, Container: "app", ContainerID: "c", Executable: "sh", Since: began, Call: began}
		if cause, _ := proveHookHung(s); !strings.Contains(cause.Summary, c.want) {
			t.Errorf("%s: %s", name, cause.Summary)
		}
	}
}

func TestHookIsProvisionalUntilItsProcessesWereSeenAtRest(t *testing.T) {
	asleep := func(d time.Duration) evidence.Process {
		return evidence.Process{Role: evidence.InContainer, ContainerID: "c", Threads: []evidence.Thread{{State: 'S', Asleep: d}}}
	}
	main := asleep(0)
	main.Main = true
	for name, c := range map[string]struct {
		processes []evidence.Process
		want      bool
	}{
		"it has not started":          {[]evidence.Process{main}, true},
		"it was first seen just now":  {[]evidence.Process{main, asleep(time.Second)}, true},
		"its child has just begun":    {[]evidence.Process{main, asleep(time.Minute), asleep(0)}, true},
		"it sleeps beside a busy app": {[]evidence.Process{main, asleep(hangsAfter)}, false},
	} {
		s := evidence.Snapshot{Node: &evidence.Node{}, Host: evidence.Host{Processes: c.processes}}
		s.Subject = evidence.Subject{Step: step.PostStartHook, Container: "app", ContainerID: "c", Executable: "sh", Call: probedAt}
		if cause, _ := proveHookHung(s); cause.Is(Provisional) != c.want {
			t.Errorf("%s: provisional is %t", name, !c.want)
		}
	}
}

package bugreport

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/internal/view"
)

func TestReadThatIgnoresItsContextIsLeftBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hang := make(chan int)
		defer close(hang)
		_, err := within(t.Context(), 3*time.Second, func(context.Context) (int, error) { return <-hang, nil })
		if err == nil || err.Error() != "no answer in time (3s)" {
			t.Errorf("got %v", err)
		}
	})
}

func TestUnreadableConfigurationKeepsMemoryUnread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hang := make(chan struct{})
		defer close(hang)
		for name, load := range map[string]func() (*config.Config, error, error){
			"broken": func() (*config.Config, error, error) { return config.Default(), errors.New("unknown key"), nil },
			"hung":   func() (*config.Config, error, error) { <-hang; return nil, nil, nil },
		} {
			g := gatherer{Options: Options{Load: load}}
			if broken, err := g.load(t.Context()); broken == nil || err != nil {
				t.Fatalf("%s: got %v and %v", name, broken, err)
			}
			g.stacks(t.Context(), program{"the kubelet", func(context.Context) (int, error) {
				t.Errorf("%s: the kubelet was looked for", name)
				return 0, errors.New("none")
			}})
			if len(g.report.Missing) != 2 {
				t.Errorf("%s: missing are %v, want the configuration and the stacks", name, g.report.Missing)
			}
		}
	})
}

func TestModeIsThatOfTheProcess(t *testing.T) {
	for want, relays := range map[string][]control.State{
		"none": nil,
		"v2 in observe mode (process 7, serving)": {{PID: 7, Version: "v2", Role: control.Serving, Observes: true}},
		"v1 in proxy mode (process 6, draining); v2 in proxy mode (process 7, serving)": {
			{PID: 6, Version: "v1", Role: control.Draining}, {PID: 7, Version: "v2", Role: control.Serving},
		},
	} {
		if got, err := running(relays); got != want || err != nil {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
	if got, err := running([]control.State{{PID: 7, Role: control.Silent}}); err == nil {
		t.Errorf("a silent process is said to be %q", got)
	}
}

func TestOnePodIsExplainedForEachCause(t *testing.T) {
	status := view.Status{Pods: []view.Pod{{Ref: view.PodRef{Name: "-"}}}}
	for i, code := range []view.Code{"cni-hung", "cni-hung", "hook-hung", "pull-slow", "crash-loop"} {
		status.Pods = append(status.Pods, view.Pod{Ref: view.PodRef{Name: "abcde"[i : i+1]}, Cause: &view.Cause{Code: code}})
	}
	got := ""
	for _, pod := range worst(status) {
		got += pod.Ref.Name
	}
	if got != "acd" {
		t.Errorf("got the pods %q, want acd", got)
	}
}

package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/scripted"
)

const behindConfig = `
budgets: {RunPodSandbox: 1h, KubeletWait: 1h}
enforce: {cancelOnDelete: true}
overrides:
  - match: {namespaces: [limited]}
    enforce: {deadlines: {RunPodSandbox: 1s}}
`

// The observer is frozen while pods move on, and so many calls follow that the ring has none of theirs left.
func TestScaleObserverBehindTheRing(t *testing.T) {
	t.Parallel()
	scripted.Run(t, behindConfig, func(n *scripted.Node) {
		ctx, do := t.Context(), func(p *scripted.Pod, steps ...scripted.Step) { t.Helper(); n.Must(p.Do(t.Context(), steps...)) }
		hold := func(gate *scripted.Gate, p *scripted.Pod, step scripted.Step) chan error {
			done, held := make(chan error, 1), gate.Held.Load()
			go func() { done <- p.Do(n.Runtime.With(ctx, gate.Hold), step) }()
			n.Eventually("the call reaches the runtime", func() error {
				if gate.Held.Load() == held && len(done) == 0 {
					return errors.New("it has not")
				}
				return nil
			})
			return done
		}
		create, sandbox := (*scripted.Pod).Create, (*scripted.Pod).RunSandbox
		early, late := scripted.NewGate(), scripted.NewGate()

		started, ended, retried := n.Pod("a", "started"), n.Pod("a", "ended"), n.Pod("a", "retried")
		hanging, stopped := n.Pod("a", "hanging"), n.Pod("a", "stopped")
		hooked := n.Pod("a", "hooked", lab.PostStart(lab.Exec("hook")), lab.PreStop(lab.Exec("hook")))
		for _, p := range []*scripted.Pod{started, ended, retried, hanging} {
			do(p, create)
		}
		do(stopped, scripted.Birth...)
		do(hooked, scripted.Birth[:5]...)
		for range 3 {
			if retried.RunSandbox(n.Runtime.With(ctx, scripted.Fail("no addresses left"))) == nil {
				t.Fatal("a scripted failure did not reach the caller")
			}
		}
		endUnseen := []chan error{hold(early, started, sandbox), hold(early, ended, sandbox)}
		outlast := []chan error{hold(late, hanging, sandbox)}
		waitSteps(n, "ended RunPodSandbox", "hanging RunPodSandbox", "hooked KubeletWait", "retried RunPodSandbox", "started RunPodSandbox")

		observer := n.Usage().Observer.PID
		n.Must(syscall.Kill(observer, syscall.SIGSTOP))
		early.Open()
		n.Must(errors.Join(<-endUnseen[0], <-endUnseen[1]))
		do(started, scripted.Birth[2:]...)
		do(ended, slices.Concat(scripted.Birth[2:], scripted.Death)...)
		do(retried, scripted.Birth[1:]...)
		do(stopped, scripted.Death...)
		// cancelOnDelete is for postStart hooks, and this pod's is over: what runs now is its preStop hook.
		do(hooked, (*scripted.Pod).Hook, (*scripted.Pod).Delete)
		outlast = append(outlast, hold(late, hooked, (*scripted.Pod).Hook))
		limited := n.Pod("limited", "cut")
		do(limited, create)
		cut := hold(late, limited, sandbox)
		n.Must(overrunRing(ctx, n))
		_ = syscall.Kill(observer, syscall.SIGCONT) // on a slow machine it has been replaced, and the same must hold

		// The one call that is past a limit is cut, so cuts do work.
		n.Eventually("the call past its deadline is cut", func() error {
			if len(cut) == 0 {
				return errors.New("it still hangs")
			}
			return nil
		})
		if err := <-cut; err == nil {
			t.Error("the call past its deadline succeeded")
		}
		do(limited, (*scripted.Pod).Delete, (*scripted.Pod).Remove)
		// Having missed the first hook, crilens cannot tell which this one is. It guesses the name, and must not cut.
		waitSteps(n, "hanging RunPodSandbox", "hooked PostStartHook")
		if n.Metrics().Sum("crilens_dropped_total", "kind=calls") == 0 && n.Usage().Observer.PID == observer {
			t.Error("no call is counted as dropped")
		}

		late.Open()
		n.Must(errors.Join(<-outlast[0], <-outlast[1]))
		do(hanging, scripted.Birth[2:]...)
		do(hooked, scripted.Death[1:]...)
		waitNothingGoingOn(n)
	})
}

// A call that ended in time, while the observer was not running, must not be taken for one that is late.
func TestScaleFrozenObserverRaisesNoFalseAlarm(t *testing.T) {
	t.Parallel()
	const budget = 3 * time.Second
	scripted.Run(t, "budgets: {RunPodSandbox: 3s}\nenforce: {reportOnly: true, deadlines: {RunPodSandbox: 3s}}", func(n *scripted.Node) {
		observer := n.Usage().Observer.PID
		pod, gate, done := n.Pod("a", "punctual"), scripted.NewGate(), make(chan error)
		began := time.Now()
		go func() { done <- pod.Do(n.Runtime.With(t.Context(), gate.Hold), scripted.Birth...) }()
		waitSteps(n, "punctual RunPodSandbox")
		n.Must(syscall.Kill(observer, syscall.SIGSTOP))
		gate.Open()
		n.Must(<-done)
		took := time.Since(began)
		time.Sleep(budget + 200*time.Millisecond - took)
		_ = syscall.Kill(observer, syscall.SIGCONT)
		waitNothingGoingOn(n)
		if log := n.Log(); took < budget && strings.Contains(log, "a/punctual") {
			t.Errorf("a start of %s was reported", took)
		}
	})
}

// overrunRing makes more calls than the ring holds.
func overrunRing(ctx context.Context, n *scripted.Node) error {
	return inParallel(16, 4200, func(int) error {
		_, err := n.CRI.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: "long gone"})
		return err
	})
}

// waitSteps waits until status has just these rows, each a pod's name and its step, in the order of the alphabet.
func waitSteps(n *scripted.Node, want ...string) {
	n.Eventually(fmt.Sprintf("status shows %q", want), func() error {
		status, err := n.Status()
		var got []string
		for _, row := range status.Pods {
			got = append(got, row.Pod.Name+" "+row.Step)
		}
		if slices.Sort(got); err != nil || !slices.Equal(got, want) {
			return errors.Join(err, fmt.Errorf("it shows %q", got))
		}
		return nil
	})
}

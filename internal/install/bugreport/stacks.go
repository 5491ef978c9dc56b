package bugreport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/crilens/crilens/internal/node/gomem"
	"github.com/crilens/crilens/internal/node/goroutines"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/output/markdown"
)

// A program is one whose stacks are wanted, and the way to find its PID.
type program struct {
	title string
	find  func(context.Context) (int, error)
}

// stacks reads all goroutines of the programs, whichever pod they work for. It does not ask the observer, which keeps
// only those that it can tie to a step, and may itself be what hangs.
func (g *gatherer) stacks(ctx context.Context, programs ...program) {
	if !g.cfg.Probes.Goroutines {
		g.got("the goroutine stacks", errors.New("probes.goroutines is false, or the configuration cannot be read"))
		return
	}
	all := make([]markdown.Stacks, len(programs))
	var reading sync.WaitGroup
	for i, p := range programs {
		reading.Go(func() {
			var err error
			all[i], err = within(ctx, gatherLimit, p.stacks)
			g.got("the goroutine stacks of "+p.title, err)
		})
	}
	reading.Wait()
	g.report.Stacks = slices.DeleteFunc(all, func(s markdown.Stacks) bool { return len(s.Goroutines) == 0 })
}

// stacks may return some along with an error.
func (p program) stacks(ctx context.Context) (s markdown.Stacks, err error) {
	if s.Of.PID, err = p.find(ctx); err != nil {
		return s, err
	} else if s.Of.PID == 0 {
		return s, errors.New("its process is in another PID namespace")
	}
	stat, _ := proc.Node.Stat(s.Of.PID) // if it has ended, Look fails
	s.Of.Name = stat.Comm
	err = new(gomem.Cache).Look(s.Of.PID, func(process *gomem.Process) error {
		all, err := process.Goroutines()
		for _, g := range all {
			s.Goroutines = append(s.Goroutines, goroutines.Evidence(g))
		}
		return err
	})
	if err != nil {
		err = fmt.Errorf("%s: %w", s.Of, err)
	}
	return s, err
}

// Package doctor checks a node's crilens from the outside, and says how to mend what is wrong. It changes nothing.
package doctor

import (
	"context"
	"fmt"
	"io"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/systemd"
)

type verdict string

const (
	good    verdict = "ok"
	warning verdict = "warn"
	failure verdict = "FAIL"
	// skipped is for a check that does not apply, or that depends on one which failed.
	skipped verdict = "-"
)

type finding struct {
	verdict      verdict
	text, remedy string
}

func found(v verdict, format string, args ...any) finding {
	return finding{verdict: v, text: fmt.Sprintf(format, args...)}
}

func (f finding) try(format string, args ...any) finding {
	f.remedy = fmt.Sprintf(format, args...)
	return f
}

// node is what was gathered for the checks to judge.
type node struct {
	cfg       *config.Config
	configErr error

	install    systemd.Node
	installErr error
	bypassed   bool
	unitState  string
	linkTarget string
	systemd    evidence.Systemd

	relays []control.State
	// relay is the serving one, and has no PID if there is none.
	relay   control.State
	pingErr error

	runtime, runtimeName, runtimeVersion string
	runtimeErr                           error
	imageErr                             error

	kubelet    kubelet.Process
	kubeletErr error
	health     view.Health
	healthErr  error

	historySize int64
	historyErr  error

	// unreadable lists what the collectors cannot see.
	unreadable []string
}

var checks = []struct {
	name  string
	judge func(*node) finding
}{
	{"config", checkConfig},
	{"runtime", checkRuntime},
	{"systemd", checkSystemd},
	{"service", checkService},
	{"relay", checkRelay},
	{"observer", checkObserver},
	{"link", checkLink},
	{"kubelet", checkKubelet},
	{"API server", checkAPI},
	{"collector", checkCollector},
	{"probes", checkProbes},
	{"history", checkHistory},
}

// Run prints a line for each check, and returns an error if any failed. cfg stands in for a config that has configErr.
func Run(ctx context.Context, w io.Writer, cfg *config.Config, configErr error) error {
	n, err := gather(ctx, cfg)
	if err != nil {
		return err
	}
	n.configErr = configErr
	return n.report(w)
}

func (n *node) report(w io.Writer) error {
	failed := 0
	for _, check := range checks {
		f := check.judge(n)
		fmt.Fprintf(w, "%-4s  %-10s  %s\n", f.verdict, check.name, safetext.Message(f.text))
		if f.remedy != "" {
			fmt.Fprintf(w, "%18stry: %s\n", "", safetext.Message(f.remedy))
		}
		if f.verdict == failure {
			failed++
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d checks failed", failed, len(checks))
	}
	return nil
}

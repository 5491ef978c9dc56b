package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

const (
	pollPause = 200 * time.Millisecond
	// settleTime is how long the kubelet's route must hold. One that cannot use its endpoint exits in seconds.
	settleTime  = 3 * time.Second
	answerLimit = 10 * time.Second
)

// systemdRunning is false in an image build.
func systemdRunning() bool { return exists("/run/systemd/system") }

// stillBooting is true in the early boot. The service starts after that, which may be waiting for this command, as for
// cloud-init's bootcmd.
func stillBooting(ctx context.Context) bool {
	return systemctlOutput(ctx, "is-system-running") == "initializing"
}

func run(ctx context.Context, argv ...string) error {
	if out, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, strings.TrimSpace(string(out)))
	}
	return nil
}

func systemctl(ctx context.Context, args ...string) error {
	return run(ctx, append([]string{"systemctl"}, args...)...)
}

// UnitState returns what "systemctl is-active" says of a unit.
func UnitState(ctx context.Context, unit string) string {
	return systemctlOutput(ctx, "is-active", unit)
}

// systemctlOutput ignores the exit status, for queries such as is-active that exit non-zero to say no.
func systemctlOutput(ctx context.Context, args ...string) string {
	out, _ := exec.CommandContext(ctx, "systemctl", args...).Output()
	return strings.TrimSpace(string(out))
}

// startService also restarts failed units, and then points the symlink according to their state.
func startService(ctx context.Context) error {
	_ = systemctl(ctx, "reset-failed", systemd.Service, systemd.Socket, systemd.FailOpen)
	if err := systemctl(ctx, "start", systemd.Service); err != nil {
		return fmt.Errorf(`crilens did not start; "journalctl -u crilens" says why: %w`, err)
	}
	return run(ctx, "/bin/sh", systemd.Script, "started")
}

// goDirect points the symlinks at the runtime and has the relay send its clients there. Their calls in flight go on.
func (o Options) goDirect(ctx context.Context) error {
	if err := run(ctx, "/bin/sh", systemd.Script, "direct"); err != nil {
		return err
	}
	_, err := control.DirFor(o.Config.AdminSocket).Do(ctx, control.Request{Op: control.Release})
	// An active service with no relay in sight uses another adminSocket, as when this command could not read the config.
	if errors.Is(err, control.ErrNotRunning) && UnitState(ctx, systemd.Service) != "active" {
		return nil
	}
	return err
}

// restartKubelet returns once the new kubelet's calls have been coming through the relay for a while.
func (o Options) restartKubelet(ctx context.Context) error {
	old, _ := kubelet.Find()
	o.say("Restarting the kubelet; running pods keep running.")
	if err := systemctl(ctx, "restart", kubeletUnit); err != nil {
		return err
	}
	var steady int
	var since time.Time
	return poll(ctx, o.Timeout, func(ctx context.Context) error {
		pid, err := o.connectedKubelet(ctx)
		if err == nil && pid == old.PID {
			err = errors.New("the old kubelet is still running")
		}
		if err != nil || pid != steady {
			steady, since = pid, time.Now()
		}
		if err == nil && time.Since(since) < settleTime {
			err = errors.New("the kubelet does not stay up")
		}
		return err
	})
}

var errNotConnected = errors.New("the kubelet's calls do not come through crilens")

func (o Options) connectedKubelet(ctx context.Context) (pid int, err error) {
	health, err := admin.NewClient(o.Config.AdminSocket).Health(ctx)
	if err != nil {
		return 0, err
	}
	if !health.KubeletConnected {
		return 0, errNotConnected
	}
	return health.KubeletPID, nil
}

// CheckKubelet returns the reason why the kubelet's calls are not known to come through the relay just now.
func (o Options) CheckKubelet(ctx context.Context) error {
	_, err := o.connectedKubelet(ctx)
	return err
}

// connected reports whether the kubelet comes through the relay. It waits for a kubelet that is dialling again, and
// longer for an observer that is starting: a false negative would restart the kubelet.
func (o Options) connected(ctx context.Context) (bool, error) {
	err := poll(ctx, o.Timeout, func(ctx context.Context) error {
		if err := o.CheckKubelet(ctx); !errors.Is(err, errNotConnected) {
			return err
		}
		return nil
	})
	return err == nil && poll(ctx, settleTime, o.CheckKubelet) == nil, err
}

// poll returns the last error of check if it has not succeeded within the limit.
func poll(ctx context.Context, limit time.Duration, check func(context.Context) error) error {
	var last error
	if wait.PollUntilContextTimeout(ctx, pollPause, limit, true, func(ctx context.Context) (bool, error) {
		err := check(ctx)
		// The error of a check that the limit interrupted is less useful than the previous one.
		// A dial sees the deadline before ctx.Err does.
		if deadline, _ := ctx.Deadline(); last == nil || ctx.Err() == nil && time.Now().Before(deadline) {
			last = err
		}
		return err == nil, nil
	}) != nil {
		return fmt.Errorf("after %s: %w", limit, last)
	}
	return nil
}

// BypassOn sends the kubelet straight to the runtime, and keeps it there through crashes and boots.
func BypassOn(ctx context.Context, o Options) error {
	_, unlock, err := lockProxy()
	if err != nil {
		return err
	}
	defer unlock()
	if err := writeFile(systemd.BypassFile, []byte("\"crilens bypass off\" removes this file.\n"), 0o644); err != nil {
		return err
	}
	if err := o.goDirect(ctx); err != nil {
		return fmt.Errorf(`the bypass is on, but the kubelet may still be connected to the relay; "systemctl restart crilens" ends that: %w`, err)
	}
	o.say(`The kubelet's new calls go straight to the runtime until "crilens bypass off".`)
	err = awaitDirect(ctx, o.Timeout, o.CheckKubelet)
	relays, _ := control.DirFor(o.Config.AdminSocket).Relays(ctx)
	for _, relay := range relays {
		if len(relay.Calls) > 0 {
			o.say("Process %d is still finishing these calls:\n  %s", relay.PID, strings.Join(relay.Calls, "\n  "))
		}
	}
	if err != nil {
		err = fmt.Errorf(`the bypass is on, but %w; "systemctl restart crilens" ends that, and fails its calls in flight`, err)
	}
	return errors.Join(err, Retire(ctx, o.Config))
}

// awaitDirect waits until the observer no longer reports the kubelet as connected, since "bypass off", doctor, the node
// condition and the chart's pod all rely on that. The answer must hold for settleTime: the observer has just started,
// and may yet find the kubelet on the old relay. An observer that does not answer is not an error.
func awaitDirect(ctx context.Context, limit time.Duration, checkKubelet func(context.Context) error) error {
	connected := time.Now()
	return poll(ctx, limit+settleTime, func(ctx context.Context) error {
		if checkKubelet(ctx) == nil {
			connected = time.Now()
		}
		if time.Since(connected) < settleTime {
			return errors.New("the kubelet may still be connected to a relay")
		}
		return nil
	})
}

// BypassOff points the symlink at the relay again. A kubelet that is connected to the runtime follows only when it
// restarts, which happens if confirm returns true.
func BypassOff(ctx context.Context, o Options, confirm func() bool) error {
	r, unlock, err := lockProxy()
	if err != nil {
		return err
	}
	defer unlock()
	if err := os.Remove(systemd.BypassFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := startService(ctx); err != nil {
		return err
	}
	connected, err := o.connected(ctx)
	if err != nil {
		return fmt.Errorf("the bypass is off, but the kubelet's route is not known: %w", err)
	}
	if !connected {
		o.say("The bypass is off, but the kubelet keeps its direct connection until it restarts.")
		if r.KubeletUnit == "" {
			o.say("crilens does not know this node's kubelet unit; restart it yourself.")
			return nil
		}
		if !confirm() {
			o.say(`To restart it, run "crilens bypass off --restart-kubelet".`)
			return nil
		}
		if err := o.restartKubelet(ctx); err != nil {
			return err
		}
	}
	o.say("The kubelet's calls come through crilens.")
	return nil
}

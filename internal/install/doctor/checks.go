package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/systemd"
	"github.com/crilens/crilens/tracing"
)

const readLog = `"journalctl -u crilens"`

func checkConfig(n *node) finding {
	if n.configErr != nil {
		return found(failure, "%v", n.configErr).try(`mend it, then run "crilens reload"; crilens cannot start with it`)
	}
	if warnings := n.cfg.WarningsFor(n.kubelet.RequestTimeout); len(warnings) > 0 {
		return found(warning, "%s", strings.Join(warnings, "; ")).try(`review these settings; "crilens config" prints them`)
	}
	return found(good, "valid")
}

func checkRuntime(n *node) finding {
	switch {
	case n.runtime == "":
		return found(failure, "%v", n.runtimeErr).try("set runtimeEndpoint in the configuration")
	case n.runtimeErr != nil:
		return found(failure, "%s does not answer: %v", n.runtime, n.runtimeErr).try("check the runtime's service and its log")
	case n.imageErr != nil:
		return found(failure, "the image service does not answer: %v", n.imageErr).try("start it; if the kubelet no longer uses one, run %s", n.reinstall())
	}
	return found(good, "%s %s on %s", n.runtimeName, n.runtimeVersion, n.runtime)
}

func checkSystemd(n *node) finding {
	if cause, silent := diagnose.Systemd(n.systemd); silent {
		return found(failure, "%s", cause.Summary).try("%s", cause.AdviceForOperator())
	}
	if n.systemd.Manager.Socket == "" {
		return found(skipped, "it does not manage the cgroups of pods")
	}
	return found(good, "it and D-Bus answer")
}

func checkService(n *node) finding {
	switch {
	case errors.Is(n.installErr, install.ErrNotInstalled) && n.relay.Observes:
		return found(skipped, "none is installed; the observer runs in a pod, or by hand")
	case errors.Is(n.installErr, install.ErrNotInstalled) && n.relay.PID != 0:
		return found(warning, "crilens runs, but is not installed: if it stops, nothing sends the kubelet to the runtime").try(`"crilens install"`)
	case errors.Is(n.installErr, install.ErrNotInstalled):
		return found(failure, "not installed").try(`"crilens install"; if the chart observes this node, run doctor in its pod instead`)
	case n.installErr != nil:
		return found(failure, "%v", n.installErr).try("restore that file from a backup; uninstall needs it")
	case n.unitState == "":
		return found(skipped, "systemctl does not say how %s is", systemd.Service)
	case n.unitState != "active" && n.unitState != "reloading":
		return found(failure, "%s is %s", systemd.Service, n.unitState).try("read %s, mend the cause, then run %s", readLog, n.reinstall())
	}
	return found(good, "%s is active", systemd.Service)
}

func checkRelay(n *node) finding {
	if silent, ok := control.Find(n.relays, control.Silent); ok {
		return found(failure, "process %d does not answer", silent.PID).try("kill -KILL %d, if systemd's watchdog has not done so by now", silent.PID)
	}
	switch {
	case n.observeMode():
		return found(skipped, "there is none in observe mode")
	case n.relay.PID == 0:
		return found(failure, "none is running").try("%s starts it", n.reinstall())
	case n.pingErr != nil:
		return found(failure, "%v", n.pingErr).try(`"systemctl restart %s" makes the socket anew`, systemd.Socket)
	}
	for _, old := range n.relays {
		if old.Role == control.Draining && len(old.Calls) > 0 {
			return found(warning, "process %d serves; process %d is still finishing %s", n.relay.PID, old.PID, strings.Join(old.Calls, ", ")).
				try(`"crilens status" says what holds those calls up`)
		}
	}
	return found(good, "process %d, version %s, answers on %s", n.relay.PID, n.relay.Version, n.relay.Listen)
}

func checkObserver(n *node) finding {
	switch {
	case n.relay.PID == 0 && n.observeMode():
		return found(failure, "it is not running").try("read %s", readLog)
	case n.relay.PID == 0:
		return found(skipped, "needs the relay")
	case n.healthErr != nil:
		return found(failure, "%v", n.healthErr).try("it is replaced within a minute; if this lasts, read %s", readLog)
	}
	return found(good, "answers on %s", n.cfg.AdminSocket)
}

func checkLink(n *node) finding {
	link := n.install.Link
	switch {
	case n.observeMode():
		return found(skipped, "there is none in observe mode")
	case n.installErr != nil:
		return found(skipped, "needs an install")
	case n.linkTarget == "":
		return found(failure, "%s is missing, so the kubelet cannot connect", link).try("sh %s ensure", systemd.Script)
	case n.relay.PID != 0 && n.relay.Runtime != n.install.Runtime:
		return found(failure, "the relay forwards to %s, but without it the kubelet would go to %s", n.relay.Runtime, n.install.Runtime).try("%s", n.reinstall())
	case n.bypassed:
		return found(warning, "the bypass is on: %s leads to %s", link, n.linkTarget).try(`"crilens bypass off"`)
	case n.linkTarget != systemd.ProxySocket:
		return found(failure, "%s leads to %s, past crilens", link, n.linkTarget).try("%s", n.reinstall())
	}
	return found(good, "%s leads to the relay", link)
}

func checkKubelet(n *node) finding {
	switch {
	case n.observeMode() && n.kubeletErr == nil:
		return found(good, "process %d goes straight to the runtime, as it should in observe mode", n.kubelet.PID)
	case n.observed() && n.health.KubeletConnected:
		if n.kubeletErr == nil && n.kubelet.ImageEndpoint != n.kubelet.RuntimeEndpoint && !n.leadsHere(n.kubelet.ImageEndpoint) {
			return found(warning, "its pulls go to %s, past crilens", n.kubelet.ImageEndpoint).try(`"crilens install"`)
		}
		if n.kubeletErr == nil && !n.leadsHere(n.kubelet.RuntimeEndpoint) {
			return found(warning, "its calls come through crilens, but its configuration now names %s", n.kubelet.RuntimeEndpoint).try(`"crilens install"`)
		}
		return found(good, "its calls come through crilens")
	case n.kubeletErr != nil:
		return found(failure, "%v", n.kubeletErr).try(`"systemctl status %s"`, cmp.Or(n.install.KubeletUnit, "kubelet"))
	case !n.leadsHere(n.kubelet.RuntimeEndpoint):
		return found(failure, "it dials %s, past crilens", n.kubelet.RuntimeEndpoint).try(`"crilens install"`)
	case !n.observed():
		return found(skipped, "it dials %s; its route needs the observer", n.kubelet.RuntimeEndpoint)
	case n.bypassed:
		return found(warning, "it goes straight to the runtime, as the bypass demands").try(`"crilens bypass off"`)
	case n.health.KubeletAwaited:
		return found(warning, "it has not connected to crilens or the runtime yet").try(`ask again in a minute; if this lasts, "journalctl _PID=%d"`, n.health.KubeletPID)
	}
	direct := found(failure, "it went straight to the runtime, and stays there until it restarts")
	if n.serviceOnly() {
		return direct.try("restart the unit that runs the kubelet")
	}
	return direct.try(`"crilens bypass off --restart-kubelet"`)
}

// serviceOnly reports whether the kubelet was redirected by hand, as on k3s, where a plain install refuses to run.
func (n *node) serviceOnly() bool { return n.install.Link != "" && n.install.KubeletUnit == "" }

func (n *node) reinstall() string {
	if n.serviceOnly() {
		return `"crilens install --service-only"`
	}
	return `"crilens install"`
}

func (n *node) leadsHere(endpoint string) bool {
	return install.IsOwn(endpoint) || endpoint == n.cfg.Listen || endpoint == n.relay.Listen
}

func (n *node) observeMode() bool {
	return n.relay.Observes || n.relay.PID == 0 && n.install.Observe
}

func (n *node) observed() bool { return n.relay.PID != 0 && n.healthErr == nil }

func checkAPI(n *node) finding {
	switch {
	case !n.observed():
		return found(skipped, "needs the observer")
	case n.health.APIError != "":
		return found(failure, "%s; events go only to the log", n.health.APIError).
			try("check that the kubelet reaches the API server, or set kubeconfig and nodeName in the configuration")
	}
	return found(good, "reached as node %s", n.health.Node)
}

func checkCollector(n *node) finding {
	switch {
	case !n.observed():
		return found(skipped, "needs the observer")
	case n.health.TracingError != "":
		return found(failure, "%s", n.health.TracingError).try("check the collector, and tracing.endpoint and tracing.protocol in the configuration")
	case !tracing.Enabled(n.cfg.Tracing.Endpoint):
		return found(skipped, "none is set in the configuration, and no export has failed")
	}
	return found(good, "no export has failed")
}

func checkProbes(n *node) finding {
	var stuck []string
	for _, p := range n.health.StuckProbes {
		stuck = append(stuck, fmt.Sprintf("the %s probe has been blocked for %s", p.Name, safetext.Duration(time.Duration(p.Seconds*float64(time.Second)))))
	}
	if len(stuck) > 0 {
		return found(warning, "%s, so some evidence is missing", strings.Join(stuck, "; ")).
			try(`"crilens status" may name a filesystem that does not answer; the probe goes on once that does`)
	}
	if len(n.unreadable) > 0 {
		return found(warning, "they cannot see %s", strings.Join(n.unreadable, ", ")).
			try(`run crilens as root on the host, with the unit that "crilens install" writes; until then more causes come out as unknown`)
	}
	return found(good, "they see processes, kernel stacks, locks and volumes")
}

// checkHistory only warns, as a history that cannot be written costs no call and no event.
func checkHistory(n *node) finding {
	const mend = `check that disk with "df %s" and "dmesg"; calls and events do not depend on it, and crilens keeps trying`
	switch {
	case n.cfg.History.MaxSize == 0:
		return found(skipped, "history.maxSize is 0, so none is kept")
	case errors.Is(n.historyErr, history.ErrNewerFormat):
		return found(warning, "nothing is recorded: %v", n.historyErr).try("upgrade crilens again, or move the files out of %s", history.Dir())
	case n.health.HistoryError != "":
		return found(warning, "it is not being written: %s", n.health.HistoryError).try(mend, history.Dir())
	case n.historyErr != nil:
		return found(warning, "it cannot be written: %v", n.historyErr).try(mend, history.Dir())
	}
	const mib = 1 << 20
	return found(good, "%s holds %.1f of at most %.0f MiB", history.Dir(), float64(n.historySize)/mib, float64(n.cfg.History.MaxSize)/mib)
}

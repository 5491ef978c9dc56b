package doctor

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

const containerd = "/run/containerd/containerd.sock"

func healthyNode() *node {
	n := &node{
		cfg: config.Default(), install: systemd.Node{Runtime: containerd, Link: systemd.Link, KubeletUnit: "kubelet.service"},
		unitState: "active", linkTarget: systemd.ProxySocket, runtime: containerd,
		relay: control.State{PID: 7, Role: control.Serving, Listen: systemd.ProxySocket, Runtime: containerd},
	}
	n.relays = []control.State{n.relay}
	n.kubelet.RuntimeEndpoint, n.kubelet.ImageEndpoint = systemd.Link, systemd.Link
	n.health.KubeletConnected = true
	return n
}

func TestEachFaultIsBlamedOnItsOwnCheckWithARemedy(t *testing.T) {
	broken := errors.New("broken")
	for name, c := range map[string]struct {
		fault func(*node)
		want  []string
	}{
		"none":              {func(*node) {}, nil},
		"config":            {func(n *node) { n.configErr = broken }, []string{"FAIL config"}},
		"runtime":           {func(n *node) { n.runtimeErr = broken }, []string{"FAIL runtime"}},
		"run by hand":       {func(n *node) { n.installErr = install.ErrNotInstalled }, []string{"warn service"}},
		"socket":            {func(n *node) { n.pingErr = broken }, []string{"FAIL relay"}},
		"observer":          {func(n *node) { n.healthErr = broken }, []string{"FAIL observer"}},
		"no link":           {func(n *node) { n.linkTarget = "" }, []string{"FAIL link"}},
		"another runtime":   {func(n *node) { n.relay.Runtime = "/run/other.sock" }, []string{"FAIL link"}},
		"went direct":       {func(n *node) { n.health.KubeletConnected = false }, []string{"FAIL kubelet"}},
		"not dialled yet":   {func(n *node) { n.health.KubeletConnected, n.health.KubeletAwaited = false, true }, []string{"warn kubelet"}},
		"systemd is silent": {func(n *node) { n.unitState, n.systemd.Manager.Silent = "", askLimit }, []string{"FAIL systemd"}},
		"D-Bus is silent":   {func(n *node) { n.systemd.Bus.Silent = askLimit }, []string{"FAIL systemd"}},
		"pulls go past":     {func(n *node) { n.kubelet.ImageEndpoint = containerd }, []string{"warn kubelet"}},
		"API server":        {func(n *node) { n.health.APIError = "refused" }, []string{"FAIL API server"}},
		"collector":         {func(n *node) { n.health.TracingError = "refused" }, []string{"FAIL collector"}},
		"blind":             {func(n *node) { n.unreadable = []string{"kernel stacks"} }, []string{"warn probes"}},
		"history's disk":    {func(n *node) { n.historyErr = broken }, []string{"warn history"}},
		"history's writer":  {func(n *node) { n.health.HistoryError = "hung" }, []string{"warn history"}},
		"no history":        {func(n *node) { n.historyErr, n.cfg.History.MaxSize = broken, 0 }, nil},
		"no kubelet": {
			func(n *node) { n.health.KubeletConnected, n.kubeletErr = false, kubelet.ErrNotFound }, []string{"FAIL kubelet"},
		},
		"k3s has no kubelet process": {func(n *node) { n.kubelet, n.kubeletErr = kubelet.Process{}, kubelet.ErrNotFound }, nil},
		"an old relay has calls": {
			func(n *node) {
				n.relays = append(n.relays, control.State{PID: 5, Role: control.Draining, Calls: []string{"PullImage"}})
			},
			[]string{"warn relay"},
		},
		"bypassed": {
			func(n *node) { n.bypassed, n.linkTarget, n.health.KubeletConnected = true, containerd, false },
			[]string{"warn link", "warn kubelet"},
		},
		"failed open": {
			func(n *node) {
				n.unitState, n.linkTarget, n.relay, n.relays = "failed", containerd, control.State{}, nil
			},
			[]string{"FAIL service", "FAIL relay", "FAIL link"},
		},
	} {
		n := healthyNode()
		c.fault(n)
		var got []string
		for _, check := range checks {
			if f := check.judge(n); f.verdict == warning || f.verdict == failure {
				got = append(got, string(f.verdict)+" "+check.name)
			}
		}
		var out strings.Builder
		err := n.report(&out)
		failed := strings.Contains(strings.Join(c.want, " "), "FAIL")
		if !slices.Equal(got, c.want) || strings.Count(out.String(), "  try: ") != len(c.want) || (err != nil) != failed {
			t.Errorf("%s: want %q, each with a remedy; got %v:\n%s", name, c.want, err, &out)
		}
	}
}

func TestRemediesWorkWhereTheKubeletWasRedirectedByHand(t *testing.T) {
	n := healthyNode()
	n.install.KubeletUnit, n.unitState, n.linkTarget, n.health.KubeletConnected = "", "failed", containerd, false
	var out strings.Builder
	_ = n.report(&out)
	if text := out.String(); strings.Count(text, "try: ") != 3 || strings.Contains(text, `"crilens install"`) || strings.Contains(text, "--restart-kubelet") {
		t.Errorf("a remedy is missing, or would do nothing there:\n%s", text)
	}
}

package install

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/systemd"
)

// distribution is one that starts the kubelet by itself, with settings that it writes anew each time.
type distribution struct {
	name string
	// marker is a path that it makes on its nodes.
	marker string
	// units are those that may start its kubelet.
	units []string
	// setEndpoint tells the user how to give its kubelet the link.
	setEndpoint string
}

const linkFlag = "container-runtime-endpoint=unix://" + systemd.Link

var distributions = []distribution{
	rancher("k3s", "k3s.service", "k3s-agent.service"),
	rancher("rke2", "rke2-server.service", "rke2-agent.service"),
	{
		"MicroK8s", kubelet.KubeliteArgsFile, []string{"snap.microk8s.daemon-kubelite.service"},
		"In " + kubelet.KubeliteArgsFile + ", change the endpoint's line to:\n       --" + linkFlag + "\n     Leave --containerd as it is.",
	},
	{
		"k0s", "/var/lib/k0s/kubelet.conf", []string{"k0sworker.service", "k0scontroller.service"},
		"Add this to --kubelet-extra-args in the command line of k0s:\n       --" + linkFlag + "\n     Do not use --cri-socket: that switches off its containerd.",
	},
}

// rancher describes k3s or RKE2. Without the "+" the drop-in would replace the user's own kubelet-arg.
func rancher(name string, units ...string) distribution {
	return distribution{name, "/var/lib/rancher/" + name + "/agent", units, fmt.Sprintf(`Write /etc/rancher/%s/config.yaml.d/zz-crilens.yaml:
       kubelet-arg+: [%q]
     Do not use the --container-runtime-endpoint of %[1]s itself: that switches off its containerd.`, name, linkFlag)}
}

// sealedSystems cannot run a service that a user adds. The key is the ID in os-release.
var sealedSystems = map[string]string{"bottlerocket": "Bottlerocket", "talos": "Talos"}

const (
	openShiftMarker = "/etc/machine-config-daemon/currentconfig"
	useChart        = `The Helm chart with mode=observe needs no install, and "crilens status" and "crilens explain" work in its pod`
)

// host is what tells one platform from another.
type host struct {
	// system is the ID in os-release.
	system string
	// kubelet is zero if none runs.
	kubelet kubelet.Process
	exists  func(path string) bool
}

var systemID = lazy.Regexp(`(?m)^ID=["']?([\w.-]+)`)

func readHost() host {
	h := host{exists: exists}
	h.kubelet, _ = kubelet.Find()
	if m := systemID().FindStringSubmatch(drafts{}.read("/etc/os-release") + "\n" + drafts{}.read("/usr/lib/os-release")); m != nil {
		h.system = m[1]
	}
	return h
}

// checkService refuses a node that cannot run the service.
func (h host) checkService() error {
	if name, sealed := sealedSystems[h.system]; sealed {
		return fmt.Errorf("%s has no shell, and keeps no service that is added to it, so nothing was changed. %s", name, useChart)
	}
	return nil
}

// checkRedirect refuses a node whose kubelet is configured by something else.
func (h host) checkRedirect() error {
	if h.exists(openShiftMarker) {
		return errors.New("OpenShift's Machine Config Operator owns the kubelet's files, and marks a node on which they change as degraded, " +
			"so nothing was changed. " + useChart)
	}
	if h.kubelet.Unit == kubeletUnit {
		return nil // any marker is left over, or belongs to another cluster
	}
	// The running kubelet is checked before the markers: it also shows a distribution whose directories were moved.
	i := slices.IndexFunc(distributions, func(d distribution) bool {
		return slices.Contains(d.units, h.kubelet.Unit) || d.name == string(h.kubelet.Program)
	})
	if i < 0 {
		i = slices.IndexFunc(distributions, func(d distribution) bool { return h.exists(d.marker) })
	}
	if i < 0 {
		return nil
	}
	d := distributions[i]
	unit := strings.Join(d.units, " or ")
	if slices.Contains(d.units, h.kubelet.Unit) {
		unit = h.kubelet.Unit
	}
	return manualSteps(fmt.Errorf("%s configures its kubelet by itself", d.name), d.setEndpoint, unit)
}

// resetsEtc is true of Container-Optimized OS, which GKE's nodes run.
func (h host) resetsEtc() bool { return h.system == "cos" }

// checkSurvivesBoot refuses to edit a kubelet file that survives a boot on a node where the units do not. The kubelet
// would dial a symlink that is gone.
func (h host) checkSurvivesBoot(changes drafts) error {
	for _, path := range slices.Sorted(maps.Keys(changes)) {
		if h.resetsEtc() && !strings.HasPrefix(path, "/etc/") {
			return fmt.Errorf("this node resets /etc when it boots, but %s could go on naming crilens, so nothing was changed. "+
				"Give the kubelet its present endpoint as --%s in /etc/default/kubelet, and install again", path, runtimeEndpoint.flag)
		}
	}
	return nil
}

// refuseUnknownLayout gives the manual steps for a kubelet of no known distribution.
func refuseUnknownLayout(reason error) error {
	const step = "Set the kubelet's containerRuntimeEndpoint, or --container-runtime-endpoint, to the link that step 1 prints."
	return manualSteps(reason, step, "the unit that starts the kubelet")
}

func manualSteps(reason error, setEndpoint, unit string) error {
	return fmt.Errorf(`%w, so nothing was changed. To set it up by hand:
  1. Run "crilens install --service-only".
  2. %s
  3. Add a drop-in to %s, with After=%s and ExecStartPre=-/bin/sh %s ensure
  4. Run "systemctl daemon-reload", restart that unit, and check with "crilens doctor"`, reason, setEndpoint, unit, systemd.Service, systemd.Script)
}

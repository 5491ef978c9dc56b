package install

import (
	"cmp"
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/node/kubelet"
)

func TestPlatformsThatAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		system, path string
		running      kubelet.Process
		want         []string
	}{
		"kubeadm":                    {system: "debian", running: kubelet.Process{Unit: kubeletUnit}},
		"an image build":             {system: "debian"},
		"kubeadm where k3s once was": {path: "/var/lib/rancher/k3s/agent", running: kubelet.Process{Unit: kubeletUnit}},
		"a stopped k3s":              {path: "/var/lib/rancher/k3s/agent", want: []string{"/etc/rancher/k3s/config.yaml.d/", "kubelet-arg+:", "k3s.service or k3s-agent.service"}},
		"k3s with moved folders":     {running: kubelet.Process{Program: kubelet.K3s, Unit: "k3s-agent.service"}, want: []string{"kubelet-arg+:", "to k3s-agent.service,"}},
		"RKE2 where k3s once was":    {path: "/var/lib/rancher/k3s/agent", running: kubelet.Process{Unit: "rke2-agent.service"}, want: []string{"/etc/rancher/rke2/config.yaml.d/"}},
		"MicroK8s":                   {path: kubelet.KubeliteArgsFile, want: []string{"args/kubelet", "daemon-kubelite"}},
		"k0s":                        {path: "/var/lib/k0s/kubelet.conf", want: []string{"--kubelet-extra-args", "Do not use --cri-socket"}},
		"OpenShift":                  {path: openShiftMarker, running: kubelet.Process{Unit: kubeletUnit}, want: []string{"degraded", "mode=observe"}},
		"Bottlerocket":               {system: "bottlerocket", running: kubelet.Process{Unit: kubeletUnit}, want: []string{"Bottlerocket", "mode=observe"}},
		"Talos":                      {system: "talos", want: []string{"Talos", "mode=observe"}},
	} {
		h := host{system: c.system, kubelet: c.running, exists: func(path string) bool { return path == c.path }}
		err := cmp.Or(h.checkService(), h.checkRedirect())
		if (err != nil) != (c.want != nil) {
			t.Errorf("%s: got %v", name, err)
			continue
		}
		for _, part := range c.want {
			if !strings.Contains(err.Error(), part) {
				t.Errorf("%s: %q is missing from: %v", name, part, err)
			}
		}
	}
}

func TestNoChangeOutlastsTheUnits(t *testing.T) {
	inEtc, inHome := drafts{"/etc/default/kubelet": ""}, drafts{"/home/kubernetes/kubelet-config.yaml": ""}
	cos, ubuntu := host{system: "cos"}, host{system: "ubuntu"}
	if err := cmp.Or(cos.checkSurvivesBoot(inEtc), ubuntu.checkSurvivesBoot(inHome)); err != nil {
		t.Error(err)
	}
	if cos.checkSurvivesBoot(inHome) == nil {
		t.Error("after a boot the kubelet would dial a link that nothing makes")
	}
}

package kubelet

import (
	"errors"
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestK3sSettings(t *testing.T) {
	const (
		defaults = "agent/etc/kubelet.conf.d/00-k3s-defaults.conf"
		written  = "serializeImagePulls: false\ncontainerRuntimeEndpoint: unix:///written.sock"
	)
	for name, c := range map[string]struct {
		argv           string
		files          map[string]string
		root, endpoint string
		limit          evidence.PullLimit
	}{
		"defaults as flags": {"k3s server", nil, defaultRootDir, k3sEndpoint, evidence.NoPullLimit},
		"defaults in a folder, with a copy of the user's file": {
			"k3s agent --kubelet-arg config=/gone",
			map[string]string{defaults: written, "agent/etc/kubelet.conf.d/10-cli-config.conf": "maxParallelImagePulls: 4"},
			defaultRootDir, "/written.sock", 4,
		},
		"a drop-in that adds": {
			"k3s server --kubelet-arg=--serialize-image-pulls=true",
			map[string]string{
				defaults: written, "config.yaml": "kubelet-arg: root-dir=/data",
				"config.yaml.d/a.yaml": "kubelet-arg+: [container-runtime-endpoint=unix:///link.sock]", "config.yaml.d/b.bak": "kubelet-arg: []",
			},
			"/data", "/link.sock", 1,
		},
		"a drop-in that replaces": {
			"k3s server --container-runtime-endpoint /crio.sock",
			map[string]string{"config.yaml": "kubelet-arg: [root-dir=/data]", "config.yaml.d/a.yml": "kubelet-arg: [v=2]", "config.yaml.d/b.yaml": ""},
			defaultRootDir, "/crio.sock", evidence.NoPullLimit,
		},
		"another config file": {"k3s server -c DIR/other.yaml", map[string]string{"other.yaml": "kubelet-arg: [root-dir=/data]"}, "/data", k3sEndpoint, evidence.NoPullLimit},
		"a wrapper":           {"sh /opt/start", map[string]string{"config.yaml": "kubelet-arg: [root-dir=/data]"}, "/data", k3sEndpoint, evidence.UnknownPullLimit},
		"a broken file":       {"k3s server", map[string]string{"config.yaml": "["}, defaultRootDir, k3sEndpoint, evidence.UnknownPullLimit},
	} {
		dir := t.TempDir()
		for path, text := range c.files {
			write(t, dir+"/"+path, text)
		}
		s := readK3s(dir+"/data/0a1b/bin/k3s", strings.Fields(strings.ReplaceAll(c.argv, "DIR", dir)), dir+"/config.yaml").settings("/")
		if s.RootDir != c.root || s.RuntimeEndpoint != c.endpoint || s.PullLimit != c.limit || s.Kubeconfig != dir+"/agent/kubelet.kubeconfig" {
			t.Errorf("%s: %+v", name, s)
		}
	}
	if k := readK3s(k3sDataDir+"/data/0a1b/bin/k3s", []string{"k3s", "server", "-d=/srv"}, t.TempDir()+"/none"); k.dataDir != "/srv" {
		t.Errorf("with -d: %+v", k)
	}
}

func TestFindK3s(t *testing.T) {
	dir := t.TempDir()
	writer, server := hostKubelet(7, 1), hostKubelet(9, 5)
	writer.exe, server.exe, server.cgroup = dir+"/data/0a1b/bin/k3s", dir+"/data/0a1b/bin/k3s", "0::/system.slice/k3s-test.service\n"
	r := fakeProc(t, writer, server)
	write(t, r.Path(7, "comm"), "k3s-server\n")
	write(t, r.Path(7, "cmdline"), "/usr/local/bin/k3s init\x00\x00")
	write(t, r.Path(9, "comm"), "exe\n")
	write(t, r.Path(9, "cmdline"), "k3s server\x00\x00\x00")
	if p, err := r.find(nil); !errors.Is(err, ErrNotFound) {
		t.Errorf("a server without an agent: %+v, %v", p, err)
	}
	write(t, dir+"/agent/kubelet.kubeconfig", "")
	if p, err := r.find(nil); p.PID != 9 || p.Program != K3s || p.Unit != "k3s-test.service" || p.Kubeconfig != dir+"/agent/kubelet.kubeconfig" {
		t.Errorf("found %+v, %v", p, err)
	}
}

func TestFindKubelite(t *testing.T) {
	file, kubelite := t.TempDir()+"/kubelet", hostKubelet(7, 1)
	kubelite.exe = "/snap/microk8s/9/kubelite"
	r := fakeProc(t, kubelite)
	write(t, r.Path(7, "comm"), "kubelite\n")
	write(t, r.Path(7, "cmdline"), "kubelite\x00--kubelet-args-file="+file+"\x00--kubeconfig-file=/admin\x00")
	write(t, r.Path(7, "environ"), "SNAP_DATA=/data\x00SNAP_COMMON=/common\x00")
	if p, err := r.find(nil); p.PID != 7 || p.ConfigErr == nil || p.PullLimit != evidence.UnknownPullLimit {
		t.Errorf("without its file: %+v, %v", p, err)
	}
	write(t, file, `--kubeconfig=${SNAP_DATA}/kubelet.config
--root-dir="${SNAP_COMMON}/kubelet"
# --root-dir=/old
--hostname-override Edge
--container-runtime-endpoint=${SNAP_COMMON}/containerd.sock
--serialize-image-pulls=false`)
	p, err := r.find(nil)
	if p.Kubeconfig != "/data/kubelet.config" || p.RootDir != "/common/kubelet" || p.HostnameOverride != "edge" ||
		p.RuntimeEndpoint != "/common/containerd.sock" || p.PullLimit != evidence.NoPullLimit {
		t.Errorf("found %+v, %v", p, err)
	}
}

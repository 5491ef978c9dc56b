package kubelet

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/node/proc"
)

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
		t.Fatal(err)
	}
}

func link(t *testing.T, path, target string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.Symlink(target, path)); err != nil {
		t.Fatal(err)
	}
}

type fakeProcess struct {
	pid, started, uid                       int
	state, exe, pidNS, userNS, root, cgroup string
}

func hostKubelet(pid, started int) fakeProcess {
	return fakeProcess{pid: pid, started: started, state: "S", exe: "/usr/bin/kubelet", pidNS: "pid:[1]", userNS: "user:[1]", root: "/", cgroup: "0::/system.slice/kubelet.service"}
}

func (p fakeProcess) writeStat(t *testing.T, r procRoot) {
	write(t, r.Path(p.pid, "stat"), fmt.Sprintf("%d (kubelet) %s%s %d%s", p.pid, p.state, strings.Repeat(" 0", 18), p.started, strings.Repeat(" 0", 30)))
}

func fakeProc(t *testing.T, processes ...fakeProcess) procRoot {
	fs, err := proc.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	r := procRoot{fs}
	link(t, r.OwnPath("ns/pid"), "pid:[1]")
	link(t, r.OwnPath("ns/user"), "user:[1]")
	link(t, r.OwnPath("root"), "/")
	for _, p := range processes {
		p.writeStat(t, r)
		write(t, r.Path(p.pid, "comm"), "kubelet\n")
		write(t, r.Path(p.pid, "cmdline"), "kubelet\x00--kubeconfig\x00k.conf\x00")
		write(t, r.Path(p.pid, "status"), fmt.Sprintf("State:\tS\nUid:\t%d\t0\t0\t0\n", p.uid))
		write(t, r.Path(p.pid, "cgroup"), p.cgroup)
		for name, target := range map[string]string{"exe": p.exe, "ns/pid": p.pidNS, "ns/user": p.userNS, "root": p.root, "cwd": "/srv"} {
			link(t, r.Path(p.pid, name), target)
		}
	}
	return r
}

func TestFindIgnoresImpostors(t *testing.T) {
	for name, change := range map[string]func(*fakeProcess){
		"another PID namespace":  func(p *fakeProcess) { p.pidNS = "pid:[2]" },
		"another user namespace": func(p *fakeProcess) { p.userNS = "user:[2]" },
		"a pod with hostPID":     func(p *fakeProcess) { p.root = t.TempDir() },
		"a pod in the host root": func(p *fakeProcess) { p.cgroup = "0::/kubepods.slice/x" },
		"an ordinary user":       func(p *fakeProcess) { p.uid = os.Geteuid() + 1 },
		"a renamed setuid tool":  func(p *fakeProcess) { p.exe = "/usr/bin/sudo" },
		"a zombie":               func(p *fakeProcess) { p.state = "Z" },
	} {
		t.Run(name, func(t *testing.T) {
			impostor := hostKubelet(7, 1)
			change(&impostor)
			if p, err := fakeProc(t, impostor).find([]int{7}); !errors.Is(err, ErrNotFound) {
				t.Errorf("alone: found %+v, %v", p, err)
			}
			if p, err := fakeProc(t, impostor, hostKubelet(9, 5)).find([]int{7}); p.PID != 9 || p.Kubeconfig != "/srv/k.conf" {
				t.Errorf("beside the kubelet: found %+v, %v", p, err)
			}
		})
	}
}

func TestFindPrefersAPeerThenTheOldest(t *testing.T) {
	r := fakeProc(t, hostKubelet(7, 50), hostKubelet(9, 5))
	if p, err := r.find(nil); p.PID != 9 {
		t.Errorf("without peers: %d, %v", p.PID, err)
	}
	if p, err := r.find([]int{3, 7}); p.PID != 7 {
		t.Errorf("with a peer: %d, %v", p.PID, err)
	}
}

func TestAliveNoticesAReusedPID(t *testing.T) {
	r := fakeProc(t, hostKubelet(7, 50))
	p, _ := r.find(nil)
	if !p.Alive() {
		t.Error("a running kubelet is not alive")
	}
	hostKubelet(7, 51).writeStat(t, r)
	if p.Alive() || (Process{}).Alive() {
		t.Error("a process that is gone is alive")
	}
}

func TestRequestTimeout(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/kubeadm.yaml", "runtimeRequestTimeout: 0s")
	write(t, dir+"/d/10.conf", `{"runtimeRequestTimeout": "15m"}`)
	for args, want := range map[string]string{
		"--config=kubeadm.yaml":                        "2m0s",
		"--config=kubeadm.yaml --config-dir=d":         "15m0s",
		"--config-dir=d --runtime-request-timeout 30s": "30s",
		"--config=absent.yaml":                         "0s",
	} {
		if got := ReadSettings(strings.Fields(args), dir).RequestTimeout; got.String() != want {
			t.Errorf("%s: %s, want %s", args, got, want)
		}
	}
}

func TestSettingsPrecedence(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/config.json", `{"containerRuntimeEndpoint": "unix:///file", "imageServiceEndpoint": "/images"}`)
	write(t, dir+"/d/10.conf", "containerRuntimeEndpoint: /early")
	write(t, dir+"/d/20.conf", "containerRuntimeEndpoint: /late")
	write(t, dir+"/d/30.yaml", "containerRuntimeEndpoint: /ignored")
	for _, c := range []struct {
		args, runtime, image string
		from                 Origin
	}{
		{"", defaultEndpoint, defaultEndpoint, Origin{}},
		{"--config config.json", "/file", "/images", Origin{File: dir + "/config.json"}},
		{"--config=config.json --config-dir=d", "/late", "/images", Origin{File: dir + "/d/20.conf"}},
		{"--container-runtime-endpoint=/a --config-dir d --container_runtime_endpoint unix:///b", "/b", "/b", Origin{Flag: true}},
	} {
		s := ReadSettings(strings.Fields(c.args), dir)
		if s.RuntimeEndpoint != c.runtime || s.ImageEndpoint != c.image || s.RuntimeFrom != c.from || s.RootDir != defaultRootDir || s.ConfigErr != nil {
			t.Errorf("%q: %+v", c.args, s)
		}
	}
	if s := ReadSettings([]string{"--config=missing"}, dir); s.ConfigErr == nil {
		t.Error("a missing config file went unnoticed")
	}
}

func TestDetectRuntime(t *testing.T) {
	root := t.TempDir()
	own, cri := root+"/run/crilens/proxy.sock", root+"/run/crilens/cri.sock"
	expect := func(when, dialed, want string) {
		t.Helper()
		if got, err := detectRuntime(root, dialed, own); got != want || (err != nil) != (want == "") {
			t.Errorf("%s: %q, %v; want %q", when, got, err, want)
		}
	}
	expect("on a bare host", "", "")
	write(t, root+"/usr/bin/containerd", "")
	expect("at boot", "", root+defaultEndpoint)
	expect("with a direct kubelet", "/srv/rt.sock", "/srv/rt.sock")
	expect("with the kubelet on the relay", own, root+defaultEndpoint)
	link(t, root+"/var/run", root+"/run")
	write(t, root+"/run/crio/version", "")
	expect("with the kubelet on the relay by another path", root+"/var/run/crilens/proxy.sock", root+defaultEndpoint)

	l, err := net.Listen("unix", root+"/run/crio/crio.sock")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	link(t, root+"/srv/alias.sock", own)
	expect("with a socket in a known place", root+"/srv/alias.sock", root+"/run/crio/crio.sock")
	write(t, root+"/var/lib/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///srv/file.sock")
	expect("with a stopped kubelet", "", "/srv/file.sock")
	link(t, cri, "/srv/linked.sock")
	expect("with the link turned away", cri, "/srv/linked.sock")
	link(t, root+"/run/crilens/direct/runtime.sock", "/srv/installed.sock")
	expect("once installed", own, "/srv/installed.sock")
}

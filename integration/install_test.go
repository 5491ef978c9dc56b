package integration

import (
	"bufio"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/crilens/crilens/integration/internal/lab"
)

// nodeFiles lists the folders that an install may touch, with each file's mode, owner and checksum.
func nodeFiles(n *lab.Node) string {
	return n.Try("sh", "-c", `find /etc/systemd /etc/crilens /etc/default /etc/kubernetes /usr/lib/systemd/system /usr/local/lib/systemd \
		/opt/bin /usr/local/bin/crilens /var/lib/kubelet/*.yaml /var/lib/kubelet/*.env \
		-printf '%p %m %u %l\n' -type f -exec cksum {} \; 2>/dev/null | sort`).Stdout
}

func requireFiles(t *testing.T, n *lab.Node, want string) {
	t.Helper()
	got := nodeFiles(n)
	for _, pair := range [][3]string{{"new", got, want}, {"lost", want, got}} {
		for line := range strings.Lines(pair[1]) {
			if !strings.Contains(pair[2], line) {
				t.Errorf("%s: %s", pair[0], line)
			}
		}
	}
}

func TestInstallAndUninstallEachLayout(t *testing.T) {
	t.Parallel()
	n := lab.StartSystemd(t, lab.Options{})
	web := n.RunPod("web")
	execStart := regexp.MustCompile(`ExecStart=.*`).FindString(n.ReadFile(lab.VendorUnits + "/kubelet.service"))
	config := n.ReadFile(lab.KubeletConfig)
	endpoint := "unix://" + lab.RuntimeSocket
	flag := "--container-runtime-endpoint=" + endpoint
	const (
		dropIn   = lab.VendorUnits + "/kubelet.service.d/10-layout.conf"
		instance = "/var/lib/kubelet/instance-config.yaml"
		flagsEnv = "/var/lib/kubelet/kubeadm-flags.env"
	)
	unit := func(args string) string {
		return "[Service]\nEnvironmentFile=-" + flagsEnv + "\nExecStart=\n" + execStart + " " + args + "\n"
	}
	for _, c := range []struct {
		name    string
		files   map[string]string
		changed string
	}{
		{"flag", map[string]string{dropIn: unit(flag)}, "zz-crilens-endpoint.conf"},
		{"environment file", map[string]string{dropIn: unit("$KUBELET_KUBEADM_ARGS"), flagsEnv: `KUBELET_KUBEADM_ARGS="` + flag + `"`}, flagsEnv},
		{"drop-in folder", map[string]string{
			dropIn:                                   unit("--config-dir=/etc/kubernetes/kubelet.d"),
			"/etc/kubernetes/kubelet.d/10-node.conf": "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\ncontainerRuntimeEndpoint: " + endpoint,
		}, "zz-crilens.conf"},
		{"config file with an image endpoint", map[string]string{lab.KubeletConfig: config + "imageServiceEndpoint: " + endpoint + "\n"}, "image.sock"},
		{"instance config", map[string]string{instance: "containerRuntimeEndpoint: " + endpoint + "\n"}, instance},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := n.For(t)
			defer n.WriteFile(lab.KubeletConfig, config)
			for path, text := range c.files {
				n.WriteFile(path, text)
				defer n.Remove(path)
			}
			before := nodeFiles(n)
			if plan := n.Run("crilens", "install", "--dry-run"); !strings.Contains(plan, c.changed) {
				t.Errorf("the plan does not mention %s:\n%s", c.changed, plan)
			}
			requireFiles(t, n, before)

			n.Run("crilens", "install")
			installed, kubelet := nodeFiles(n), n.PID(lab.Kubelet)
			n.RunPod("through", lab.Image(n.NewImage("app").Ref))
			n.WaitMetric(1, "crilens_step_duration_seconds", "step=PullImage")
			n.WaitMetric(1, "crilens_step_duration_seconds", "step=RunPodSandbox")
			n.Run("crilens", "install")
			requireFiles(t, n, installed)
			if n.PID(lab.Kubelet) != kubelet {
				t.Error("a second install restarted the kubelet")
			}

			n.Run("crilens", "uninstall")
			requireFiles(t, n, before)
			if left := serviceProcesses(n); left != nil || n.Try("test", "-e", "/run/crilens").Status == 0 {
				t.Errorf("/run/crilens is left, or these: %s", left)
			}
		})
	}
	n.RunPod("after")
	requireUntouched(t, n, web)
}

// killInstallAt kills an install once it has printed a line.
func killInstallAt(t *testing.T, n *lab.Node, line string) {
	t.Helper()
	install := n.Command(t.Context(), "sh", "-c", "echo $$; exec crilens install")
	out, err := install.StdoutPipe()
	if err != nil || install.Start() != nil {
		t.Fatal("cannot start the install: ", err)
	}
	defer func() { _ = install.Wait() }()
	var pid int
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if pid == 0 {
			_, _ = fmt.Sscan(lines.Text(), &pid)
		} else if strings.HasPrefix(lines.Text(), line) {
			if err := n.Machine.Signal(pid, syscall.SIGKILL); err != nil {
				t.Fatal(err)
			}
			return
		}
	}
	t.Fatalf("the install never printed %q", line)
}

func TestInstallRecoversFromTrouble(t *testing.T) {
	t.Parallel()
	n := lab.StartSystemd(t, lab.Options{})
	web := n.RunPod("web")
	before := nodeFiles(n)

	t.Run("a kubelet that is slow to stop", func(t *testing.T) {
		n := n.For(t)
		defer watchWarnings(t, n)()
		const dropIn = lab.VendorUnits + "/kubelet.service.d/10-slow.conf"
		n.WriteFile(dropIn, "[Service]\nExecStop=/bin/sleep 15\n")
		n.Run("crilens", "install")
		n.Run("rm", "-r", filepath.Dir(dropIn))
		requireServes(t, n, "after-a-slow-stop")
		n.Run("crilens", "uninstall")
		requireFiles(t, n, before)
	})
	t.Run("a kubelet that does not come through", func(t *testing.T) {
		n := n.For(t)
		defer plantHistory(t, n)(true)
		// This node writes the kubelet's config anew at each start.
		const dropIn = lab.VendorUnits + "/kubelet.service.d/10-reset.conf"
		n.Run("cp", lab.KubeletConfig, "/opt/kubelet.yaml")
		n.WriteFile(dropIn, "[Service]\nExecStartPre=/bin/cp /opt/kubelet.yaml "+lab.KubeletConfig+"\n")
		if result := n.Try("crilens", "install", "--timeout=5s"); result.Status != 1 || !strings.Contains(result.Stderr, "was rolled back") {
			t.Errorf("got %+v", result)
		}
		n.Run("rm", "-r", filepath.Dir(dropIn))
		requireFiles(t, n, before)
	})
	t.Run("killed", func(t *testing.T) {
		n := n.For(t)
		killInstallAt(t, n, "Restarting the kubelet")
		n.Run("crilens", "install")
		n.Run("crilens", "doctor")
	})
	t.Run("a mistyped endpoint", func(t *testing.T) {
		n := n.For(t)
		installed := nodeFiles(n)
		if result := n.Try("crilens", "install", "--runtime-endpoint=/run/typo.sock"); result.Status != 1 || !strings.Contains(result.Stderr, "no runtime answers") {
			t.Errorf("got %+v", result)
		}
		requireFiles(t, n, installed)
		n.Run("crilens", "uninstall")
		requireFiles(t, n, before)
	})
	t.Run("redirected by hand", func(t *testing.T) {
		n := n.For(t)
		const dropIn = lab.VendorUnits + "/kubelet.service.d/10-wrapper.conf"
		kubelet, _ := n.Machine.Process(n.PID(lab.Kubelet))
		n.Run("crilens", "install", "--service-only")
		n.WriteFile("/opt/kubelet.sh", "exec "+strings.Join(kubelet.Argv, " ")+" --container-runtime-endpoint=unix://"+lab.KubeletLink)
		n.WriteFile(dropIn, "[Service]\nExecStart=\nExecStart=/bin/sh /opt/kubelet.sh\n")
		restart := func() { n.Run("sh", "-c", "systemctl daemon-reload && systemctl restart kubelet") }
		restart()
		n.WaitMetric(1, "crilens_kubelet_connected")
		if result := n.Try("crilens", "uninstall"); result.Status != 1 || linkTarget(n) != lab.ProxySocket {
			t.Errorf("uninstall would strand the kubelet at the next boot: %+v", result)
		}
		n.Run("rm", "-r", filepath.Dir(dropIn), "/opt/kubelet.sh")
		restart()
		n.Eventually("uninstall succeeds", func() error {
			if result := n.Try("crilens", "uninstall"); result.Status != 0 {
				return errors.New(result.Stderr)
			}
			return nil
		})
		requireFiles(t, n, before)
	})
	t.Run("no restart and another prefix", func(t *testing.T) {
		n := n.For(t)
		kubelet := n.PID(lab.Kubelet)
		n.Run("crilens", "install", "--no-restart", "--prefix", "/opt")
		if relay, _ := n.Machine.Process(n.PID(lab.Crilens)); relay.Argv[0] != "/opt/bin/crilens" || n.PID(lab.Kubelet) != kubelet {
			t.Errorf("the relay is %q, or the kubelet was restarted", relay.Argv)
		}
		n.Run("systemctl", "restart", "kubelet")
		n.WaitMetric(1, "crilens_kubelet_connected")
		n.Run("/opt/bin/crilens", "uninstall")
		requireFiles(t, n, before)
	})
	t.Run("an image build for kubeadm and CRI-O", func(t *testing.T) {
		// Bare namespaces: no systemd, kubelet or runtime is running there.
		out, err := lab.StartMachine(t).Command(t.Context(), "sh", "-ec", `
			printf '[Service]\nEnvironmentFile=-/etc/default/kubelet\nExecStart=/usr/bin/kubelet --config=%s $KUBELET_EXTRA_ARGS\n' \
				/var/lib/kubelet/config.yaml >/etc/systemd/system/kubelet.service
			"$0" install --no-restart --runtime-endpoint /run/crio/crio.sock
			cat /etc/default/kubelet
			systemctl is-enabled crilens
			/usr/local/bin/crilens uninstall
			for file in /etc/default/kubelet /etc/crilens /usr/local/bin/crilens; do test ! -e $file; done`,
			filepath.Join(lab.Checkout(t), "bin", "lab", "crilens")).CombinedOutput()
		if err != nil {
			t.Errorf("%v\n%s", err, out)
		}
		requireMentions(t, string(out), `KUBELET_EXTRA_ARGS="--container-runtime-endpoint=unix:///run/crilens/run/crio/crio.sock"`+"\nenabled\n")
	})
	n.RunPod("after")
	requireUntouched(t, n, web)
}

func TestInstallGuide(t *testing.T) {
	t.Parallel()
	lab.Tool(t, "nfpm")
	n := lab.StartSystemd(t, lab.Options{})
	web := n.RunPod("web")
	page := openManual(t, n, "install.md", "amd64", runtime.GOARCH)
	page.dir = "/var/lib/packages"
	n.Mkdir(page.dir)
	pack := exec.Command(filepath.Join(lab.Checkout(t), "packaging", "pack"),
		filepath.Join(lab.Checkout(t), "bin", "lab", "crilens"), runtime.GOARCH, "v1.0.0", filepath.Join(n.Machine.Dir, page.dir))
	if out, err := pack.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	n.Remove(lab.CrilensProgram)
	n.WriteFile("/var/lib/dpkg/status", "")
	before, kubelet := nodeFiles(n), n.PID(lab.Kubelet)

	page.run("dpkg --install")
	requireFiles(t, n, before)
	if left := serviceProcesses(n); left != nil || n.PID(lab.Kubelet) != kubelet {
		t.Errorf("the package restarted the kubelet, or started %s", left)
	}
	page.run("crilens install --dry-run")
	n.RunPod("through")
	n.WaitMetric(1, "crilens_step_duration_seconds", "step=RunPodSandbox")

	noCallFailed, relay := watchKubeletCalls(t, n), n.PID(lab.Crilens)
	page.run("dpkg --install")
	n.WaitExited(relay)
	page.run("crilens reload")
	page.run("bypass on")
	noCallFailed()
	page.run("bypass off")
	page.run("crilens doctor")

	noCallFailed = watchKubeletCalls(t, n)
	page.run("dpkg --remove")
	n.RunPod("direct")
	noCallFailed()
	requireFiles(t, n, before)

	page.run("tar -xzf")
	before = nodeFiles(n)
	kubelet = n.PID(lab.Kubelet)
	page.run("--mode observe")
	page.run("crilens uninstall")
	requireFiles(t, n, before)
	if n.PID(lab.Kubelet) != kubelet {
		t.Error("observe mode restarted the kubelet")
	}
	page.run("crilens install --dry-run")
	page.run("crilens uninstall")
	requireFiles(t, n, before)
	requireUntouched(t, n, web)
	page.requireAllRun("make install", "make dist", "rpm --upgrade", "rpm --erase")
}

// TestLongInstallFromAFreshClone builds the last commit on the node, which has the host's Go caches and no network.
func TestLongInstallFromAFreshClone(t *testing.T) {
	t.Parallel()
	n := lab.StartSystemd(t, lab.Options{})
	n.Remove(lab.CrilensProgram)
	page := openManual(t, n, "install.md")
	page.dir = "/var/lib/clone"
	n.Run("git", "-c", "safe.directory=*", "clone", "--quiet", lab.Checkout(t), page.dir)
	settings, err := exec.Command("go", "env", "GOCACHE", "GOMODCACHE", "GOROOT").Output()
	if err != nil {
		t.Fatal(err)
	}
	folders := strings.Split(string(settings), "\n")
	page.variables = fmt.Sprintf("export GOCACHE=%q GOMODCACHE=%q PATH=%q/bin:$PATH\n", folders[0], folders[1], folders[2])
	page.run("make install")
	n.Run("rm", "-r", page.dir)

	page.dir = "/"
	page.run("crilens install --dry-run")
	n.RunPod("through")
	n.WaitMetric(1, "crilens_step_duration_seconds", "step=RunPodSandbox")
	page.run("crilens doctor")
}

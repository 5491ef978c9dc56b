package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// The tests on a guest do not run in parallel: an emulated processor needs the whole machine.

// installAsTheREADMESays runs crilens from a checkout's bin folder, on a node that does not have it.
func installAsTheREADMESays(t *testing.T, n *lab.Node) (before string) {
	t.Helper()
	before = moveBinaryAside(n)
	requireMentions(t, n.Run(builtBinary, "status"), "snapshot")
	n.Run(builtBinary, "install")
	return before
}

const builtBinary = "/root/bin/crilens"

// moveBinaryAside leaves the node as one that never had crilens, and returns its files.
func moveBinaryAside(n *lab.Node) string {
	n.Run("sh", "-ec", `install -D "$0" "$1"; rm "$0"; sync`, lab.CrilensProgram, builtBinary)
	return nodeFiles(n)
}

// requireServes requires that a new pod starts through crilens, and that doctor finds nothing wrong.
func requireServes(t *testing.T, n *lab.Node, name string) {
	t.Helper()
	e := n.Explain(n.RunPod(name))
	if e.Source != "proxy" || !slices.ContainsFunc(e.Timeline, func(s lab.Step) bool { return s.Step == "RunPodSandbox" }) {
		t.Errorf("the calls of pod %s did not come through crilens: %+v", name, e)
	}
	n.Run("crilens", "doctor")
}

func waitRestarted(n *lab.Node, pod *corev1.Pod) {
	before := pod.Status.ContainerStatuses[0].ContainerID
	*pod = *n.WaitPod(pod, "running again", func(pod *corev1.Pod) bool {
		status := pod.Status.ContainerStatuses[0]
		return status.Ready && status.ContainerID != before
	})
}

// watchWarnings returns a function that fails the test if crilens has raised a warning since.
func watchWarnings(t *testing.T, n *lab.Node) func() {
	earlier := n.AllEvents()
	return func() {
		t.Helper()
		raised := slices.DeleteFunc(n.AllEvents().FromCrilens().Warnings(), func(event corev1.Event) bool {
			return slices.ContainsFunc(earlier, func(e corev1.Event) bool { return e.UID == event.UID })
		})
		if len(raised) > 0 {
			t.Errorf("nothing was stuck, yet:\n%s", raised)
		}
	}
}

// requireReadsTheJournal makes a fault that only the kubelet's log tells of. crilens runs that command.
func requireReadsTheJournal(n *lab.Node, crilens func(args ...string) string) {
	pod := n.Create(n.Pod("no-path", lab.Volume("data", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/absent", Type: new(corev1.HostPathDirectory)}})))
	n.WaitPodEvent(pod, "FailedMount")
	n.Eventually("the journal is quoted", func() error {
		text := strings.Join(strings.Fields(crilens("explain", "--verbose", "--logs", pod.Name)), " ")
		return check(strings.Contains(text, "/absent is not a directory") && !strings.Contains(text, "log is not read"), "%s", text)
	})
	n.ForceDelete(pod)
}

func TestGuestInShort(t *testing.T) {
	n := lab.StartGuest(t, lab.GuestOptions{})
	requireMentions(t, n.Run("sh", "-c", "stat -f -c %T /sys/fs/cgroup; ls /sys/fs/cgroup"), "cgroup2fs", "kubepods.slice")
	installAsTheREADMESays(t, n)
	web := n.Create(n.Pod("web"))

	stuck := cniWaitsForALock(n)
	n.WaitPodEvent(stuck.pod, "StepOverBudget", stuck.says)
	if err := stuck.explainedBy(n.Explain(stuck.pod).PodReport); err != nil {
		t.Error(err)
	}
	n.Eventually("the goroutines that wait for the plugin are seen", func() error {
		if text := n.Run("crilens", "explain", "--verbose", stuck.pod.Name); !strings.Contains(text, "podWorkerLoop") || !strings.Contains(text, "setupPodNetwork") {
			return errors.New(text)
		}
		return nil
	})
	stuck.lift()
	requireReadsTheJournal(n, func(args ...string) string { return n.Run(append([]string{"crilens"}, args...)...) })
	n.WaitRunning(stuck.pod)
	web = n.WaitRunning(web)
	requireMentions(t, n.Kubectl("exec", web.Name, "--", "cat", "/proc/1/attr/current"), "cri-containerd.apparmor.d (enforce)")

	noWarning := watchWarnings(t, n)
	n.Reboot()
	waitRestarted(n, web)
	requireServes(t, n, "after")
	noWarning()
}

// Each part of TestLongGuestInstall begins and ends on a node without crilens, so that it can be run alone.
func TestLongGuestInstall(t *testing.T) {
	n := lab.StartGuest(t, lab.GuestOptions{})
	n.Run("rm", "-r", filepath.Dir(lab.CrilensConfig)) // the chart would replace the lab's file, and then remove it
	web, before := n.RunPod("web"), moveBinaryAside(n)
	for _, part := range []struct {
		name string
		run  func(*testing.T, *lab.Node)
	}{
		{"power cut during the install", func(t *testing.T, n *lab.Node) { cutDuringInstall(t, n, web) }},
		{"power cut after the install", func(t *testing.T, n *lab.Node) { cutAfterInstall(t, n, web) }},
		{"power cut with a stuck pod", func(t *testing.T, n *lab.Node) { cutWithAStuckPod(t, n, web) }},
		{"slow restart", restartSlowly},
		{"upgrade", upgradeOnGuest},
		{"chart in observe mode", observeFromTheChart},
		{"chart in proxy mode", proxyFromTheChart},
	} {
		t.Run(part.name, func(t *testing.T) {
			n := n.For(t)
			defer func() {
				n.Kubectl("delete", "pods", "--all", "--wait=false")
				if t.Failed() {
					n.Try(builtBinary, "uninstall")
					n.Remove(lab.CrilensProgram)
				}
			}()
			n.Run("sync")
			part.run(t, n)
			requireFiles(t, n, before)
			if left := serviceProcesses(n); left != nil {
				t.Errorf("these are left: %s", left)
			}
			n.RunPod("last")
		})
	}
}

func cutDuringInstall(t *testing.T, n *lab.Node, running *corev1.Pod) {
	defer watchWarnings(t, n)()
	n.CutPowerAfter("sh", "-c", `setsid "$0" install >/dev/null 2>&1 & until grep -q crilens "$1"; do sleep 0.05; done`,
		builtBinary, lab.KubeletConfig)
	waitRestarted(n, running)
	n.Run(builtBinary, "install")
	requireServes(t, n, "after-a-second-install")
	n.Run("crilens", "uninstall")
}

func cutAfterInstall(t *testing.T, n *lab.Node, running *corev1.Pod) {
	defer watchWarnings(t, n)()
	n.CutPowerAfter(builtBinary, "install")
	waitRestarted(n, running)
	requireServes(t, n, "after-the-cut")
	n.Run("crilens", "uninstall")
}

// The fault does not outlast the cut, so only the history can know of it afterwards.
func cutWithAStuckPod(t *testing.T, n *lab.Node, running *corev1.Pod) {
	n.Run(builtBinary, "install")
	stuck := cniWaitsForALock(n)
	name := n.Namespace + "/" + stuck.pod.Name
	n.WaitPodEvent(stuck.pod, "StepOverBudget", stuck.says)
	n.CutPowerAfter("sleep", "1") // a record is written in the background, as its event is
	waitRestarted(n, running)
	n.WaitRunning(stuck.pod)

	row := regexp.MustCompile(name + ` +RunPodSandbox .* cni-hung +not seen`)
	if history := n.Run("crilens", "history"); !row.MatchString(history) {
		t.Errorf("no row matches %s:\n%s", row, history)
	}
	requireMentions(t, n.Run("crilens", "explain", name), "Was slow", "cni-hung")
	n.Delete(stuck.pod)
	n.WaitGone(stuck.pod)
	n.Run("systemctl", "restart", "crilens")
	requireMentions(t, n.Run("crilens", "explain", name), "cni-hung", stuck.says)
	n.Run("crilens", "uninstall")
}

func restartSlowly(t *testing.T, n *lab.Node) {
	defer watchWarnings(t, n)()
	n.Run(builtBinary, "install")
	n.Run("systemctl", "set-property", "--runtime", "crilens", "CPUQuota=10%")
	began := time.Now()
	restart := n.Try("systemctl", "restart", "crilens")
	t.Logf("the restart took %.0fs", time.Since(began).Seconds())
	n.Run("sh", "-ec", `rm -r /run/systemd/system.control/crilens.service.d; systemctl daemon-reload
		echo max >/sys/fs/cgroup/system.slice/crilens.service/cpu.max`)
	if link, restarts := linkTarget(n), n.UnitProperty("crilens", "NRestarts"); restart.Status != 0 || link != lab.ProxySocket || restarts != "0" {
		t.Errorf("the link leads to %s, after %s restarts: %+v", link, restarts, restart)
	}
	n.Run("crilens", "uninstall")
}

func upgradeOnGuest(t *testing.T, n *lab.Node) {
	n.CopyProgram(filepath.Join(lab.Tool(t, "crilens-55e7bdd"), "crilens"), lab.CrilensProgram)
	n.Run("crilens", "install")
	noCallFailed, stopCalling := watchKubeletCalls(t, n), callThroughLink(t, n)
	defer stopCalling()
	n.Run("install", builtBinary, filepath.Dir(lab.CrilensProgram))
	n.Run("crilens", "reload")
	n.Run("crilens", "install")
	requireRunsInstalledProgram(t, n, lab.Crilens)
	t.Logf("%d calls beside the kubelet's", stopCalling())
	noCallFailed()
	requireServes(t, n, "upgraded")
	n.Run("crilens", "uninstall")
	n.Remove(lab.CrilensProgram) // it was there before the install, so the uninstall leaves it
}

// guestCluster gives the guest the chart's image. helm and kubectl run beside the guest.
func guestCluster(t *testing.T, n *lab.Node) cluster {
	t.Helper()
	host := n.ControlPlane()
	if !strings.Contains(n.Run("ctr", "-n", "k8s.io", "images", "list", "--quiet"), chartImage) {
		host.LinkPrograms(lab.Tool(t, "helm"), "/usr/local/bin")
		importChartImage(t, n)
	}
	t.Cleanup(func() { host.Run("helm", "uninstall", "crilens", "-n", "crilens", "--ignore-not-found") })
	return cluster{host, t, openManual(t, host, "cluster.md", "node-1", lab.NodeName)}
}

func importChartImage(t *testing.T, n *lab.Node) {
	t.Helper()
	dir := t.TempDir()
	packImage(t, dir, chartImage+":v1", filepath.Join(lab.Checkout(t), "bin", "lab", "crilens"))
	archive, err := exec.Command("tar", "-C", dir, "-c", ".").Output()
	if err != nil {
		t.Fatal(err)
	}
	n.WriteFile("/root/image.tar", string(archive))
	n.Run("ctr", "-n", "k8s.io", "images", "import", "/root/image.tar")
}

func observeFromTheChart(t *testing.T, n *lab.Node) {
	c := guestCluster(t, n)
	named := func() string {
		return n.Run("sh", "-c", `find /etc /opt /run /tmp /usr/local /var -xdev -name '*crilens*' | sort`)
	}
	before, kubelet := named(), n.PID(lab.Kubelet)
	c.page.run("--create-namespace --set mode=observe")
	c.waitAgent(nil)

	// The second needs the node's cgroups, which the pod's own cgroup namespace hides.
	hung := []hungPod{cniWaitsForALock(n), frozenContainer(n)}
	waitPodStuck(n, hung[0].pod, "CNIHung")
	for _, h := range hung {
		n.Eventually("the chart's pod explains "+h.pod.Name, func() error {
			var e lab.Explanation
			if err := json.Unmarshal([]byte(c.inPod("explain", h.pod.Name, "-o", "json")), &e); err != nil || e.Source != "observer" {
				return errors.Join(err, fmt.Errorf("the source is %q", e.Source))
			}
			return h.explainedBy(e.PodReport)
		})
	}

	requireReadsTheJournal(n, c.inPod)

	c.page.run("uninstall=true")
	c.waitNoAgent()
	requireNoConditions(t, n, hung[0].pod)
	for _, h := range hung {
		h.lift()
		h.waitMovedOn(n)
	}
	// The kubelet removes a pod's logs up to a minute after the pod.
	n.Eventually("no file with crilens in its name is left", func() error {
		if now := named(); now != before {
			return fmt.Errorf("there were:\n%sand there are:\n%s", before, now)
		}
		return nil
	})
	if n.PID(lab.Kubelet) != kubelet {
		t.Error("the kubelet was restarted")
	}
}

func proxyFromTheChart(t *testing.T, n *lab.Node) {
	c := guestCluster(t, n)
	c.page.run("kubectl label")
	c.waitAgent(nil)
	requireServes(t, n, "under-the-chart")
	c.page.run("uninstall=true")
	c.waitNoAgent()
}

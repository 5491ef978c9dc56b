package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

// waitTold waits until explain, with the logs quoted, has all the parts.
func waitTold(t *testing.T, n *lab.Node, pod *corev1.Pod, parts ...string) {
	n.Eventually("explain tells of "+strings.Join(parts, " and "), func() error {
		text := strings.Join(strings.Fields(n.Try("crilens", "explain", "--logs", pod.Namespace+"/"+pod.Name).Stdout), " ")
		for _, part := range parts {
			if !strings.Contains(text, part) {
				return fmt.Errorf("it says: %s", text)
			}
		}
		t.Logf("%.20s: told after %s", pod.Name, time.Since(pod.CreationTimestamp.Time).Round(time.Second))
		return nil
	})
}

// denyAllNames is a DNS server that knows no name.
func denyAllNames(t *testing.T, n *lab.Node) lab.PodOption {
	server, err := n.Machine.ListenUDP(lab.NodeIP + ":53")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		for message := make([]byte, 512); ; {
			size, from, err := server.ReadFrom(message)
			if err != nil {
				return
			}
			message[2], message[3] = 0x81, 0x83 // an answer: NXDOMAIN
			_, _ = server.WriteTo(message[:size], from)
		}
	}()
	return func(pod *corev1.Pod) {
		pod.Spec.DNSPolicy, pod.Spec.DNSConfig = corev1.DNSNone, &corev1.PodDNSConfig{Nameservers: []string{lab.NodeIP}}
	}
}

func TestWhatTheNodeHasSaidIsRead(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Kubelet: "kubeAPIQPS: 5\nkubeAPIBurst: 30"})
	driver := n.NewCSIDriver(false).Run()
	loop := func(name, attempt string, options ...lab.PodOption) *corev1.Pod {
		return n.Create(n.Pod(name, append(options, lab.Grace(0), lab.InitContainer("wait", "sh", "-c", "until "+attempt+"; do sleep 1; done"))...))
	}
	longName := n.Create(n.Pod(strings.Repeat("long.", 50) + "x"))
	unresolved := loop("unresolved", "nslookup etcd-0.etcd.shop.svc", denyAllNames(t, n))
	refused := loop("refused", "nc "+lab.NodeIP+" 2399 </dev/null 2>/dev/null")
	oneHandle := n.Create(n.Pod("one-handle", driver.NewVolumeFor("fs-1").As("a"), driver.NewVolumeFor("fs-1").As("b")))
	noConfig := n.Create(n.Pod("no-config", lab.Volume("settings", corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{
		LocalObjectReference: corev1.LocalObjectReference{Name: "absent"},
	}})))
	noPath := n.Create(n.Pod("no-path", lab.Volume("data", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/etc/hosts", Type: new(corev1.HostPathDirectory)}})))
	waitTold(t, n, noPath, "volume-not-ready", "/etc/hosts is not a directory")
	waitTold(t, n, longName, "retry-loop", "file name too long")
	n.Record(longName, "retry-loop")
	waitTold(t, n, unresolved, "keeps running", "does not resolve", "can't find etcd-0.etcd.shop.svc: NXDOMAIN")
	waitTold(t, n, refused, "is refused when it connects")
	waitTold(t, n, oneHandle, "which have one volumeHandle")
	waitTold(t, n, noConfig, "volume-not-ready", `configmap "absent" not found`)
	for _, pod := range []*corev1.Pod{longName, unresolved, refused, oneHandle, noConfig, noPath} {
		n.ForceDelete(pod)
	}

	// The kernel refuses an overlay whose upper directory is on another.
	snapshots := n.Folders.ContainerdRoot + "/io.containerd.snapshotter.v1.overlayfs/snapshots"
	n.Run("sh", "-ec", `mkdir "$0.upper" "$0.work"; mount -t overlay -o "lowerdir=$0,upperdir=$0.upper,workdir=$0.work" overlay "$0"`, snapshots)
	nested := n.Create(n.Pod("nested"))
	waitTold(t, n, nested, "kernel", "not supported as upperdir")
	n.ForceDelete(nested)
	n.Run("umount", "--lazy", snapshots)

	n.DropPort(droppedPort)
	agent := n.Pod("agent", lab.HostPath("cni", "/etc/cni/lab.d"), lab.ReadinessProbe("false"), lab.Script(fmt.Sprintf("nc %s %d; sleep 9999", lab.NodeIP, droppedPort)))
	agent.Spec.HostNetwork = true
	n.Create(agent)
	network := n.BreakNetwork()
	unconnected := n.Create(n.Pod("unconnected"))
	waitTold(t, n, unconnected, "network-not-ready", "should come from pod "+n.Namespace+"/agent", fmt.Sprintf("%s:%d, which does not answer", lab.NodeIP, droppedPort))
	n.ForceDelete(unconnected)
	network.Lift()

	for i := range 6 {
		greedy := n.Pod(fmt.Sprint("greedy-", i))
		for j := range 60 {
			name := fmt.Sprint("claim-", i, "-", j)
			lab.Volume(name, corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}})(greedy)
		}
		n.Create(greedy)
	}
	n.WaitLog(lab.Kubelet, "Error processing volume", "greedy-")
	modest := n.Create(n.Pod("modest", lab.Volume("scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})))
	waitTold(t, n, modest, "kubelet-blocked", "populator", "rate limit", "kubeAPIQPS")
}

// Without the proxy, only the logs have these errors, and nothing tells crilens which of their words are secret.
func TestSecretsInLogsReachOnlyATerminal(t *testing.T) {
	t.Parallel()
	const secret = "Zq7xVault"
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Mode: config.Observe})
	inCNI := n.Pod("cni")
	n.FailCNI(inCNI, "cannot log in with "+secret+": connection refused")
	pods := []*corev1.Pod{
		n.Create(inCNI),
		n.Create(n.Pod("init", lab.Grace(0), lab.InitContainer("wait", "sh", "-c", `while :; do printf '\033[2Jlogin %s: permission denied\n' `+secret+"; sleep 1; done"))),
		n.Create(n.Pod("crash", lab.Script("echo fatal: no access with "+secret+"; exit 3"))),
	}
	hook := n.Create(n.Pod("hook", lab.Env("KEY", secret), lab.PostStart(lab.Exec("sh", "-c", "echo $KEY "+secret+" >&2; exit 1"))))
	for _, pod := range pods {
		waitTold(t, n, pod, secret)
	}
	n.WaitExplain(hook, "a cause", func(e lab.Explanation) bool { return e.Cause.Code == "hook-failed" || e.Cause.Code == "crash-loop" })
	n.WaitPodEvent(pods[1], "StepOverBudget", "its log says: permission denied")
	n.WaitPodEvent(pods[0], "StepOverBudget", "(retry-loop)")

	written := []string{n.Run("crilens", "status"), n.Run("crilens", "status", "-o", "json"), n.Run("crilens", "history", "-o", "json"), n.AllEvents().FromCrilens().String()}
	for _, pod := range append(pods, hook) {
		name, file := pod.Namespace+"/"+pod.Name, "/run/"+pod.Name
		written = append(written, n.Run("crilens", "explain", "-v", name), n.Run("crilens", "explain", "-v", "--logs", "-o", "json", name),
			n.Run("crilens", "explain", "--logs", "--record", file+".json", name), n.ReadFile(file+".json"))
		if quoted := n.Run("crilens", "explain", "--logs", name); strings.Contains(quoted, "\x1b") {
			t.Errorf("a log's escape sequence is in %q", quoted)
		}
	}
	n.Run("crilens", "report", "--file", "/run/report.md")
	for _, text := range append(written, n.ReadFile("/run/report.md"), n.Log(lab.Crilens), n.Run("sh", "-c", "cat /run/crilens/admin.state/* "+historyDir+"/*.jsonl")) {
		if strings.Contains(text, secret) {
			t.Errorf("the secret is in:\n%s", text)
		}
	}
}

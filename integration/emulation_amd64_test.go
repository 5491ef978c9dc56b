package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crilens/crilens/integration/internal/lab"
)

const arm64Program = "/opt/arm64/crilens"

// emulated stands in for crilens. The relay starts its own binary as the observer, which takes binfmt_misc; in a new user
// namespace, from Linux 6.7, that is a table of its own, and older kernels refuse the mount.
const emulated = `#!/bin/sh
exec unshare --user --map-root-user --mount sh -ec '
	mount -t binfmt_misc none /opt/arm64/binfmt
	sed s,/usr/libexec/qemu-binfmt/,/opt/arm64/qemu-, /opt/arm64/qemu-aarch64.conf >/opt/arm64/binfmt/register
	exec "$0" "$@"' ` + arm64Program + ` "$@"
`

func TestArm64ExplainsAHungHook(t *testing.T) {
	t.Parallel()
	// From its user namespace crilens cannot look into the kubelet's process for the kubeconfig.
	n := lab.Start(t, lab.Options{Config: "kubeconfig: /etc/kubernetes/kubelet.conf\nbudgets: {PostStartHook: 5s}\n"})
	program := filepath.Join(t.TempDir(), "crilens")
	build := exec.CommandContext(t.Context(), "go", "-C", lab.Checkout(t), "build", "-trimpath", "-o", program, "./cmd/crilens")
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH=arm64")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	n.Stop(lab.Crilens)
	n.CopyProgram(program, arm64Program)
	n.Mkdir("/opt/arm64/binfmt")
	n.LinkPrograms(lab.Tool(t, "qemu-user"), "/opt/arm64")
	n.Run("ln", "-s", "qemu-aarch64-static", "/opt/arm64/qemu-aarch64-binfmt-P")
	writeScript(n, lab.CrilensProgram, emulated)
	n.Start(lab.Crilens)

	gate := n.NewGate()
	pod := n.Create(n.Pod("web", lab.PostStart(lab.Exec(gate.Command()...)), gate.Mount))
	n.WaitPodEvent(pod, "StepOverBudget", "PostStartHook", "hook-hung")
	if got := n.WaitCause(pod, "hook-hung"); got.Source != "proxy" || got.Container != lab.App {
		t.Errorf("got %+v", got)
	}
	var underQEMU []string
	for _, p := range n.Processes() {
		if len(p.Argv) > 3 && strings.Contains(p.Argv[0], "qemu") {
			underQEMU = append(underQEMU, p.Argv[3])
		}
	}
	if !slices.Contains(underQEMU, "run") || !slices.Contains(underQEMU, "observe") {
		t.Errorf("want the relay and the observer under QEMU, got %q", underQEMU)
	}
	gate.Open()
	n.WaitRunning(pod)
}

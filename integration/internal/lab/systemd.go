package lab

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
)

// VendorUnits is where the units of the node's components are, as if packages had put them there.
const VendorUnits = "/usr/lib/systemd/system"

// KubeletLink is what the kubelet dials after crilens install. By its end the kubelet knows to take CRI-O's statistics
// from cAdvisor, and not from the CRI, where one container's hung call would hold up the removal of all others.
var KubeletLink = ByRuntime("/run/crilens/cri.sock", "/run/crilens/run/crio/crio.sock")

//go:embed systemd.sh
var systemdBoot string

// StartSystemd is Start for a node whose PID 1 is systemd and whose kubelet goes straight to containerd, ready for
// "crilens install". From then on the component Crilens is the installed service.
func StartSystemd(t T, options Options) *Node {
	t.Helper()
	if _, err := os.Stat("/usr/lib/systemd/systemd"); err != nil {
		t.Fatalf("this test runs the host's systemd in private namespaces; install it: %v", err)
	}
	options.Init, options.WithoutCrilens = &systemdInit{}, true
	n := Start(t, options)
	unit := n.unit(Crilens)
	n.WriteFile(VendorUnits+"/crilens.service.d/lab.conf", "[Service]\n"+serviceSettings(unit))
	t.Cleanup(func() {
		if t.Failed() {
			fmt.Fprintf(t.Output(), "systemd:\n%s\n", tail(n.Journal(), 30))
		}
	})
	return n
}

// Journal returns systemd's own messages. The components write to their logs.
func (n *Node) Journal() string {
	n.t.Helper()
	return n.Try("journalctl", "--no-pager", "--output=short-precise").Stdout
}

// UnitProperty returns a property of a unit, such as ActiveState or NRestarts.
func (n *Node) UnitProperty(unit, property string) string {
	n.t.Helper()
	return strings.TrimSpace(n.Run("systemctl", "show", "--value", "--property", property, unit))
}

// systemdInit runs each component as NAME.service.
type systemdInit struct{ up sync.Once }

func (*systemdInit) Command() (argv, env []string) {
	return []string{"sh", "-c", systemdBoot}, []string{"container=lab"}
}

// await is for the first use: until systemd answers, the folders of the units may still be the host's.
func (s *systemdInit) await(n *Node) {
	n.t.Helper()
	s.up.Do(func() {
		n.Eventually("systemd has started", func() error {
			if state := n.Try("systemctl", "is-active", "systemd-journald"); state.Status != 0 {
				return errors.New(state.Stdout + state.Stderr)
			}
			return nil
		})
	})
}

func (s *systemdInit) Start(n *Node, unit Unit) error {
	s.await(n)
	path := fmt.Sprintf("%s/%s.service", VendorUnits, unit.Name)
	if _, err := os.Stat(n.Machine.Path(path)); err != nil && unit.Name != Crilens {
		text := "[Service]\nExecStart=" + strings.Join(unit.Argv, " ") + "\n" + serviceSettings(unit)
		switch unit.Name {
		case Kubelet:
			text += "Restart=always\nRestartSec=1\n[Unit]\nAfter=" + string(Runtime) + ".service\nStartLimitIntervalSec=0\n"
		case Containerd, CRIO:
			text += "KillMode=process\nDelegate=yes\n"
		case APIServer:
			text += "KillSignal=SIGKILL\n" // asked politely, it waits a minute for its watches
		}
		n.WriteFile(path, text)
		n.Run("systemctl", "daemon-reload")
	}
	n.Run("systemctl", "start", string(unit.Name))
	return nil
}

func serviceSettings(unit Unit) string {
	text := "StandardOutput=append:" + unit.Log + "\n"
	for _, variable := range unit.Env {
		text += "Environment=" + strconv.Quote(variable) + "\n"
	}
	return text
}

func (*systemdInit) Stop(n *Node, c Component) error {
	return n.Command(context.Background(), "systemctl", "stop", "--no-block", string(c)).Run()
}

func (s *systemdInit) PID(n *Node, c Component) int {
	s.await(n)
	pid, _ := strconv.Atoi(n.UnitProperty(string(c), "MainPID"))
	return pid
}

package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Component is a daemon of the node, by its program's name.
type Component string

// The components. Crilens is the relay. It starts the Observer itself, and both write to one log.
const (
	Etcd              Component = "etcd"
	APIServer         Component = "kube-apiserver"
	ControllerManager Component = "kube-controller-manager"
	Scheduler         Component = "kube-scheduler"
	Jaeger            Component = "jaeger"
	Containerd        Component = "containerd"
	CRIO              Component = "crio"
	Crilens           Component = "crilens"
	Observer          Component = "observer"
	Kubelet           Component = "kubelet"
)

const logDir = "/var/log/lab"

func logFile(c Component) string {
	if c == Observer {
		c = Crilens
	}
	return logDir + "/" + string(c) + ".log"
}

// Start starts a component that is not running, and waits until it serves.
func (n *Node) Start(c Component) {
	n.t.Helper()
	n.launch(c)
	n.waitServing(c)
}

func (n *Node) launch(c Component) {
	n.t.Helper()
	n.requirePrivate("starting " + string(c))
	if pid := n.options.Init.PID(n, c); pid != 0 {
		n.t.Fatalf("%s is running already, as process %d", c, pid)
	}
	n.check(n.options.Init.Start(n, n.unit(c)), "starting "+string(c))
}

func (n *Node) waitServing(c Component) {
	n.t.Helper()
	n.Eventually(string(c)+" serves", func() error {
		if n.options.Init.PID(n, c) == 0 {
			n.t.Fatalf("%s ended:\n%s", c, tail(n.Log(c), 15))
		}
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		return n.serving(ctx, c)
	})
}

// PID returns a component's PID in the node, waiting for it to have one.
func (n *Node) PID(c Component) (pid int) {
	n.t.Helper()
	n.Eventually(string(c)+" runs", func() error {
		if pid = n.findPID(c); pid == 0 {
			return errors.New("there is no such process")
		}
		return nil
	})
	return pid
}

func (n *Node) findPID(c Component) int {
	if c == Observer {
		return n.newestCrilens("observe")
	}
	if n.inGuest {
		pid, _ := strconv.Atoi(n.UnitProperty(string(c), "MainPID"))
		return pid
	}
	return n.options.Init.PID(n, c)
}

// newestCrilens finds the process with a subcommand. One that was replaced may still be there.
func (n *Node) newestCrilens(subcommand string) (pid int) {
	for _, p := range n.Processes() {
		if len(p.Argv) > 1 && strings.HasPrefix(filepath.Base(p.Argv[0]), "crilens") && p.Argv[1] == subcommand {
			pid = max(pid, p.PID)
		}
	}
	return pid
}

// Stop ends a component in the ordinary way, and waits until it is gone.
func (n *Node) Stop(c Component) {
	n.t.Helper()
	n.requirePrivate("stopping " + string(c))
	pid := n.PID(c)
	if c == Observer {
		n.Signal(c, syscall.SIGTERM)
	} else {
		n.check(n.options.Init.Stop(n, c), "stopping "+string(c))
	}
	n.WaitExited(pid)
}

// Kill ends a component with SIGKILL, and waits until that process is gone.
func (n *Node) Kill(c Component) {
	n.t.Helper()
	n.WaitExited(n.Signal(c, syscall.SIGKILL))
}

// Freeze stops a component with SIGSTOP, until the fault is lifted.
func (n *Node) Freeze(c Component) *Fault {
	n.t.Helper()
	n.requirePrivate("freezing " + string(c))
	return n.stopProcess(n.PID(c))
}

// Signal signals a component, and returns the PID that it signalled.
func (n *Node) Signal(c Component, signal syscall.Signal) int {
	n.t.Helper()
	n.requirePrivate("a signal to " + string(c))
	pid := n.PID(c)
	n.check(n.SignalProcess(pid, signal), "signalling "+string(c))
	return pid
}

// WaitExited waits until a process of the node has ended.
func (n *Node) WaitExited(pid int) {
	n.t.Helper()
	n.Eventually(fmt.Sprintf("process %d has ended", pid), func() error {
		if p, alive := n.Process(pid); alive {
			return fmt.Errorf("%q is in state %s", p.Argv, p.State)
		}
		return nil
	})
}

// Log returns all that a component has written, over all its runs.
func (n *Node) Log(c Component) string {
	if n.inGuest {
		return n.Try("journalctl", "--no-pager", "--output=cat", "--unit", string(c)).Stdout
	}
	content, _ := os.ReadFile(n.Machine.Path(logFile(c)))
	return string(content)
}

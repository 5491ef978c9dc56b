package agent

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// hostRootVar names the directory at which a pod sees its node's files.
	hostRootVar = "CRILENS_HOST_ROOT"
	// joinHostVar, if set, has a pod with hostPID join the namespaces of the node's first process.
	joinHostVar = "CRILENS_JOIN_HOST"
)

// EnterHost has this process see the node's filesystem as its own, if it runs in a pod that is meant to.
func EnterHost() error {
	if os.Getenv(joinHostVar) != "" {
		return fmt.Errorf("%s: cannot join the node's namespaces: %w", joinHostVar, joinHost())
	}
	root := os.Getenv(hostRootVar)
	if root == "" {
		return nil
	}
	if err := unix.Chroot(root); err != nil {
		return fmt.Errorf("%s: cannot change the root to %s: %w", hostRootVar, root, err)
	}
	return errors.Join(os.Chdir("/"), os.Unsetenv(hostRootVar))
}

// joinHost runs this program again in the node's mount and cgroup namespaces, and exits with it. It returns only if
// that fails. A new root would not do for the collectors: /proc would still show the pod's mounts, and cgroups relative to
// the pod's own.
//
// This process stays behind, because "kubectl exec" joins the namespaces of the container's first process.
func joinHost() error {
	// Namespaces belong to a thread, and those of the main thread count as the process's.
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		failed := make(chan error)
		go func() { failed <- joinHost() }()
		return <-failed
	}
	if err := errors.Join(joinNamespaces(), os.Unsetenv(joinHostVar)); err != nil {
		return err
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	child, err := os.StartProcess("/proc/self/exe", os.Args, &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr},
		Sys:   &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	})
	if err != nil {
		return err
	}
	go func() {
		for received := range signals {
			_ = child.Signal(received) // it has ended, which Wait reports
		}
	}()
	state, err := child.Wait()
	if err == nil {
		os.Exit(state.ExitCode())
	}
	return err
}

// joinNamespaces moves this thread. Its working directory stays the pod's, so that /proc/self/cwd leads to the pod's volume.
func joinNamespaces() error {
	workDir, err := os.Open(".")
	if err != nil {
		return err
	}
	defer workDir.Close()
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	for _, name := range []string{"cgroup", "mnt"} {
		namespace, err := os.Open("/proc/1/ns/" + name)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(namespace.Fd()), 0), namespace.Close()); err != nil {
			return err
		}
	}
	return workDir.Chdir()
}

package machine

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
)

// Main runs the part of this package that needs a process of its own. The args are those after the program's name.
func Main(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "keep":
		return keep(args[1])
	case len(args) == 3 && args[0] == "boot":
		return boot(args[1], args[2])
	case len(args) == 1 && args[0] == "reap":
		return reap()
	case len(args) > 3 && args[0] == "enter":
		return enter(args[1], args[2], args[3:])
	case len(args) > 2 && args[0] == "spawn":
		return spawn(args[1], args[2:])
	}
	return fmt.Errorf("unexpected arguments %q: only the lab runs this program", args)
}

// enter leaves the namespaces to nsenter, since a process with threads cannot join a mount namespace.
func enter(dir, initPID string, argv []string) error {
	if err := joinCgroups(dir); err != nil {
		return err
	}
	return become(append([]string{"nsenter", "--target", initPID, "-m", "-n", "-p", "-u", "-i", "-C", "--"}, argv...), os.Environ())
}

func spawn(log string, argv []string) error {
	out, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr = out, out
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	fmt.Println(cmd.Process.Pid)
	return nil
}

func become(argv, env []string) error {
	path, err := exec.LookPath(argv[0])
	if err != nil {
		return err
	}
	return syscall.Exec(path, argv, env)
}

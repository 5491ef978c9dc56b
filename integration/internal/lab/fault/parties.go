package fault

import (
	"io"
	"net"
	"os/exec"
	"strconv"

	"golang.org/x/sys/unix"
)

// askUnix connects to the socket args[0], and reads until the server hangs up.
func askUnix(args []string) error {
	conn, err := net.Dial("unix", args[0])
	if err == nil {
		_, err = io.Copy(io.Discard, conn)
	}
	return err
}

// serveUnix listens on the socket args[0], and runs the rest of args for its first client.
func serveUnix(args []string) error {
	listener, err := net.Listen("unix", args[0])
	if err != nil {
		return err
	}
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	defer conn.Close()
	return exec.Command(args[1], args[2:]...).Run()
}

// flock is the command of that name, which busybox lacks. It locks a descriptor, or a file while it runs a command.
func flock(args []string) error {
	if fd, err := strconv.Atoi(args[0]); err == nil {
		return unix.Flock(fd, unix.LOCK_EX)
	}
	if err := waitForLock(args); err != nil {
		return err
	}
	return exec.Command(args[1], args[2:]...).Run()
}

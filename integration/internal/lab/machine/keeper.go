package machine

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// keep runs a machine until standard input closes. Its lock on the machine's folder tells other runs that it lives.
func keep(encodedConfig string) (err error) {
	var config Config
	if err := json.Unmarshal([]byte(encodedConfig), &config); err != nil {
		return err
	}
	end := make(chan os.Signal, 1)
	signal.Notify(end, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGPIPE)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		end <- unix.SIGHUP
	}()

	own, abandoned, err := claimFolders()
	if err != nil {
		return err
	}
	defer own.Close()
	defer func() { err = errors.Join(err, remove(own.Name())) }()
	for _, dir := range abandoned {
		// A leftover that will not go is no reason to refuse this run; the next one tries again.
		_ = remove(dir.Name())
		_ = dir.Close()
	}
	if err := makeCgroups(own.Name()); err != nil {
		return err
	}

	booted, bootedWriter, err := os.Pipe()
	if err != nil {
		return err
	}
	// Pdeathsig fires when the thread that started the child ends.
	runtime.LockOSThread()
	// The machine's network takes the size of its table from the one in which it is made. The host's stays as it is.
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("making namespaces: %w", err)
	}
	shrinkTCPTables()
	pid1 := exec.Command(config.Program, "boot", own.Name(), encodedConfig)
	pid1.Env, pid1.Dir, pid1.Stderr = Env, "/", os.Stderr
	pid1.ExtraFiles = []*os.File{bootedWriter}
	pid1.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		Pdeathsig:  unix.SIGKILL,
	}
	if err := pid1.Start(); err != nil {
		return fmt.Errorf("making namespaces: %w", err)
	}
	_ = bootedWriter.Close()
	if word, _ := io.ReadAll(booted); len(word) == 0 {
		return fmt.Errorf("PID 1: %w", pid1.Wait())
	}
	fmt.Println(own.Name(), pid1.Process.Pid)

	<-end
	_ = pid1.Process.Kill()
	thawCgroups(own.Name())
	_ = pid1.Wait()
	return nil
}

// shrinkTCPTables gives each network that is made from the calling thread's a small table of TCP connections of its own.
// Otherwise they share the host's, and each read of /proc/net/tcp walks its hundreds of thousands of buckets.
// Before Linux 6.1 there is no such setting, and a node is only slower.
func shrinkTCPTables() {
	_ = os.WriteFile("/proc/sys/net/ipv4/tcp_child_ehash_entries", []byte("4096"), 0o644)
}

// claimFolders locks a new folder, and every folder that no keeper holds.
func claimFolders() (own *os.File, abandoned []*os.File, err error) {
	if err := os.MkdirAll(Home, 0o700); err != nil {
		return nil, nil, err
	}
	// Anyone can make a name in /var/tmp, and root is about to delete what it finds under this one.
	var stat unix.Stat_t
	if err := unix.Lstat(Home, &stat); err != nil || stat.Uid != 0 || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return nil, nil, fmt.Errorf("%s is not a folder that belongs to root", Home)
	}
	// This lock keeps other keepers from seeing the new folder before it is locked.
	home, err := lock(Home, 0)
	if err != nil {
		return nil, nil, err
	}
	defer home.Close()
	others, _ := filepath.Glob(filepath.Join(Home, "crilens-lab-*"))
	for _, other := range others {
		if dir, err := lock(other, unix.LOCK_NB); err == nil {
			abandoned = append(abandoned, dir)
		}
	}
	dir, err := os.MkdirTemp(Home, "crilens-lab-")
	if err != nil {
		return nil, nil, err
	}
	own, err = lock(dir, unix.LOCK_NB)
	return own, abandoned, err
}

func lock(path string, flags int) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|flags); err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("locking %s: %w", path, err)
	}
	return file, nil
}

// remove deletes what is left of a machine whose PID 1 was killed. The folder goes last, as it lists the cgroups.
func remove(dir string) error {
	if err := removeCgroups(dir); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

package machine

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// kubeletSysctls are host-wide, and the kubelet sets them unless they already have these values. A plain file bound
// over each leaves the host's alone.
var kubeletSysctls = map[string]string{
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/keys/root_maxbytes": "25000000",
}

// boot is the first stage of PID 1. It tells the keeper of its success on descriptor 3.
func boot(dir, encodedConfig string) error {
	if os.Getpid() != 1 {
		return errors.New("boot rearranges mounts, and runs only as PID 1 of new namespaces")
	}
	var config Config
	if err := json.Unmarshal([]byte(encodedConfig), &config); err != nil {
		return err
	}
	trees, err := hierarchies()
	if err != nil {
		return err
	}
	if err := joinCgroups(dir); err != nil {
		return err
	}
	// Only this thread gets the cgroup namespace, and only this thread survives the exec below.
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("making a cgroup namespace: %w", err)
	}
	if err := unix.Sethostname([]byte(config.Hostname)); err != nil {
		return err
	}
	if err := mountAll(dir, trees); err != nil {
		return err
	}
	shrinkTCPTables() // for the pods
	if trees[0].mount == cgroupMounts {
		leaf := filepath.Join(cgroupMounts, initCgroup)
		if err := errors.Join(os.Mkdir(leaf, 0o755), setCgroup(leaf, "cgroup.procs", "0")); err != nil {
			return err
		}
		delegateControllers(cgroupMounts)
	}
	// The keeper sees the pipe close at the exec, when PID 1 has one set of namespaces to enter.
	unix.CloseOnExec(3)
	if _, err := unix.Write(3, []byte("booted")); err != nil {
		return err
	}
	if len(config.Init) == 0 {
		config.Init = []string{config.Program, "reap"}
	}
	return become(config.Init, slices.Concat(Env, config.InitEnv))
}

// mounter stops at its first error, so that no later mount can reach the host.
type mounter struct{ err error }

func (m *mounter) do(step func() error) {
	if m.err == nil {
		m.err = step()
	}
}

func (m *mounter) mkdir(path string) string {
	m.do(func() error { return os.MkdirAll(path, 0o755) })
	return path
}

func (m *mounter) mount(source, target, fsType string, flags uintptr, options string) {
	m.do(func() error {
		if err := unix.Mount(source, target, fsType, flags, options); err != nil {
			return fmt.Errorf("mounting %s on %s: %w", source, target, err)
		}
		return nil
	})
}

// replace drops the host's mount rather than covering it: runc and the kubelet believe whatever mountinfo lists.
func (m *mounter) replace(fsType, target, options string) {
	m.do(func() error {
		if err := unix.Unmount(target, unix.MNT_DETACH); !errors.Is(err, unix.EINVAL) {
			return err
		}
		return nil
	})
	m.mount(fsType, target, fsType, 0, options)
}

func mountAll(dir string, trees []hierarchy) error {
	var m mounter
	m.mount("none", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	m.replace("proc", "/proc", "")
	m.replace("sysfs", "/sys", "")
	m.replace("tmpfs", "/run", "mode=755")
	if trees[0].mount != cgroupMounts {
		m.mount("tmpfs", cgroupMounts, "tmpfs", 0, "mode=755")
	}
	for _, tree := range trees {
		m.mount(tree.fsType, m.mkdir(tree.mount), tree.fsType, 0, tree.controllers)
		if strings.Contains(tree.controllers, ",") {
			for name := range strings.SplitSeq(tree.controllers, ",") {
				m.do(func() error { return os.Symlink(tree.mount, filepath.Join(cgroupMounts, name)) })
			}
		}
	}
	for _, path := range []string{"/var/lib", "/var/log"} {
		m.mount(m.mkdir(filepath.Join(dir, path)), path, "", unix.MS_BIND, "")
	}
	// The changes are kept in memory: on a disk, unmounting an overlay would sync everything that the host has written.
	layers := m.mkdir("/run/lab/layers")
	for _, path := range []string{"/etc", "/usr", "/opt"} {
		upper, work := m.mkdir(layers+path+"/upper"), m.mkdir(layers+path+"/work")
		m.mount("overlay", path, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", path, upper, work))
	}
	for name, value := range kubeletSysctls {
		file := filepath.Join(m.mkdir("/run/lab/sysctl"), filepath.Base(name))
		m.do(func() error { return os.WriteFile(file, []byte(value+"\n"), 0o644) })
		m.mount(file, "/proc/sys/"+name, "", unix.MS_BIND, "")
	}
	m.mount("none", "/", "", unix.MS_REC|unix.MS_SHARED, "")
	return m.err
}

// reap is the second stage of PID 1.
func reap() error {
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD)
	for {
		if pid, _ := unix.Wait4(-1, nil, unix.WNOHANG, nil); pid <= 0 {
			<-children
		}
	}
}

package lab

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"
	"golang.org/x/sys/unix"
)

// GuestIP is the guest's address. The control plane, the registry and the test's own servers are at NodeIP.
const GuestIP = "10.87.0.2"

const (
	guestDir     = "/run/guest"
	guestMonitor = guestDir + "/monitor.sock"
	guestConsole = logDir + "/console.log"
)

// kernelPanic matches a panic on the console, with the oops that led to it. The kubelet has a node restart after a panic,
// so a test sees only that its faults and its connections are gone.
var kernelPanic = regexp.MustCompile(`(?:(?:Oops|BUG):(?s:.*?))?Kernel panic(?s:.*?)Rebooting in`)

// GuestOptions describes a guest. The zero value has containerd 2.4 and runc.
type GuestOptions struct {
	// DebianRuntime takes Debian's containerd 1.7 and crun instead.
	DebianRuntime bool
	// Config is the text of crilens's config file.
	Config string
}

// guest is a virtual machine beside a node's control plane.
type guest struct {
	// key is the host's path of the key with which root logs in.
	key     string
	options GuestOptions
}

// StartGuest returns a node as users have it: Debian 13 under QEMU, with systemd, cgroup v2 alone and AppArmor, joined by
// kubeadm. Its kubelet goes straight to containerd, and the crilens command is there. Commands and files are the guest's;
// ControlPlane gives the machine around it. Faults that would harm the host are safe inside.
func StartGuest(t T, options GuestOptions) *Node {
	t.Helper()
	requireRoot(t)
	takeSeat(t)
	for _, program := range []string{"qemu-system-x86_64", "ssh", "ip"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Fatalf("a guest needs the Debian packages qemu-system-x86, openssh-client and iproute2: %v", err)
		}
	}
	image, kubernetes, labnode, crilens := Tool(t, "guest"), Tool(t, "kubernetes"), build(t, "integration", "labnode"), build(t, ".", "crilens")
	began := time.Now()
	host := newNode(t, Options{Controllers: true, Init: &plainInit{}})
	t.Cleanup(func() {
		if t.Failed() {
			console := host.Try("cat", guestConsole).Stdout
			fmt.Fprintf(t.Output(), "console:\n%s\n", tail(console, 8))
			for _, report := range kernelPanic.FindAllString(console, -1) {
				fmt.Fprintf(t.Output(), "the guest's kernel panicked:\n%s\n", report)
			}
		}
		if err := host.close(); err != nil {
			t.Errorf("ending the guest: %v", err)
		}
	})
	host.guest = &guest{key: filepath.Join(image, "key"), options: options}
	host.LinkPrograms(kubernetes, "/usr/local/bin")
	host.powerOn(image)
	join := host.startKubeadmControlPlane()

	n := &Node{t: t, node: host.node, inGuest: true}
	n.awaitBoot("")
	t.Logf("the guest had booted after %.0fs, under %s", time.Since(began).Seconds(), map[bool]string{true: "KVM", false: "emulation"}[kvmWorks()])
	n.provision(options, labnode, crilens)
	n.runtimeConn = n.dialGRPC(RuntimeSocket)
	n.CRI = newCRI(n.runtimeConn)
	n.Pull(BusyboxImage)
	n.Run(join...)
	n.WaitReady()
	n.Run("sync")
	t.Logf("the guest was Ready after %.0fs", time.Since(began).Seconds())
	return n.For(t)
}

// OCIRuntime is the name of the program that runs the node's containers.
func (n *Node) OCIRuntime() string {
	if usesCrun() || n.guest != nil && n.guest.options.DebianRuntime {
		return "crun"
	}
	return "runc"
}

// ControlPlane returns the view of a guest's node whose commands and files are those of the machine around the guest.
func (n *Node) ControlPlane() *Node { return &Node{node: n.node, t: n.t, Namespace: n.Namespace} }

// kernelArgs has norandmaps because QEMU translates a program anew for each address at which it is loaded, and gets
// slower with every copy that it keeps. It has panic=1 to boot again after the rare "Oops: int3" of a kernel that patches
// its own code at boot, while an emulated processor still runs the old.
const kernelArgs = "root=/dev/nvme0n1 rw console=ttyS0 quiet net.ifnames=0 mitigations=off norandmaps panic=1 systemd.ssh_auto=no"

// powerOn starts QEMU. What the guest writes lasts until QEMU ends, and never reaches the image.
func (n *Node) powerOn(image string) {
	n.t.Helper()
	n.Mkdir(guestDir)
	n.Run("sh", "-ec", "ip tuntap add guest0 mode tap; ip link set guest0 master lab0 up")
	processor := "-accel tcg,thread=multi -cpu Nehalem"
	if kvmWorks() {
		processor = "-accel kvm -cpu host"
	}
	args := strings.Fields(`qemu-system-x86_64 -machine q35 -smp 2 -m 2560 -nodefaults -display none ` + processor + `
		-device nvme,serial=root,drive=root -device virtio-rng-pci
		-netdev tap,id=net,ifname=guest0,script=no,downscript=no -device virtio-net-pci,netdev=net,romfile=
		-monitor unix:` + guestMonitor + `,server,nowait -serial file:` + guestConsole)
	args = append(args, "-drive", "if=none,id=root,format=raw,snapshot=on,file="+filepath.Join(image, "disk"), "-kernel", filepath.Join(image, "vmlinuz"),
		"-append", kernelArgs)
	_, err := n.Machine.Spawn(logDir+"/qemu.log", []string{"TMPDIR=/var/lib"}, args...)
	n.check(err, "starting QEMU")
}

// kvmWorks needs the processor's own support: some virtual machines have a /dev/kvm that runs no ordinary kernel.
func kvmWorks() bool {
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	return unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) == nil && regexp.MustCompile(`\b(vmx|svm)\b`).Match(cpus)
}

// ssh returns the command that runs argv in the guest. All commands share one connection, as a login takes seconds.
func (g *guest) ssh(argv []string) []string {
	return append(strings.Fields(`ssh -F none -o BatchMode=yes -o LogLevel=ERROR -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null
		-o ConnectTimeout=20 -o ControlMaster=auto -o ControlPersist=yes -o ControlPath=`+guestDir+`/ssh.sock`),
		"-i", g.key, "root@"+GuestIP, shellescape.QuoteCommand(argv))
}

const bootID = "/proc/sys/kernel/random/boot_id"

// awaitBoot waits until the guest has finished a boot other than the one with that ID.
func (n *Node) awaitBoot(before string) {
	n.t.Helper()
	n.Eventually("the guest has booted", func() error {
		if id := n.Try("cat", bootID); id.Status != 0 || id.Stdout == before {
			n.hangUp()
			time.Sleep(time.Second)
			return fmt.Errorf("it has not: %s%s", id.Stderr, n.ControlPlane().Log("qemu"))
		}
		return nil
	})
	n.Try("systemctl", "is-system-running", "--wait")
	// The guest's sockets have the same paths on the machine around it, from where the tests dial them.
	for _, socket := range []string{RuntimeSocket, KubeletLink} {
		n.ControlPlane().Mkdir(filepath.Dir(socket))
		n.ControlPlane().Remove(socket)
		n.ControlPlane().Run("ssh", "-F", "none", "-O", "forward", "-S", guestDir+"/ssh.sock", "-L", socket+":"+socket, GuestIP)
	}
}

// hangUp ends the shared connection, which would hang once the guest has gone.
func (n *Node) hangUp() {
	n.ControlPlane().Try("ssh", "-F", "none", "-O", "exit", "-S", guestDir+"/ssh.sock", GuestIP)
}

// Reboot shuts the guest down in order, and returns once it has booted again.
func (n *Node) Reboot() {
	n.t.Helper()
	before, boots := n.ReadFile(bootID), n.boots()
	n.Try("systemctl", "reboot", "--no-block")
	n.hangUp()
	n.Eventually("the guest has gone down", func() error {
		if n.boots() == boots {
			return errors.New("its console shows no restart")
		}
		return nil
	})
	n.awaitBoot(before)
}

func (n *Node) boots() int {
	return strings.Count(n.ControlPlane().ReadFile(guestConsole), "reboot: Restarting system")
}

// CutPowerAfter runs a command, and resets the guest as soon as it has ended, so that all is lost that has not reached the
// disk. It returns once the guest has booted again.
func (n *Node) CutPowerAfter(argv ...string) {
	n.t.Helper()
	before := n.ReadFile(bootID)
	monitor, err := n.Machine.Dial(context.Background(), "unix", guestMonitor)
	n.check(err, "reaching QEMU")
	defer monitor.Close()
	n.Run(argv...)
	_, err = io.WriteString(monitor, "system_reset\n")
	n.check(err, "resetting the guest")
	// QEMU prompts once when the monitor is opened, and again after each command.
	for replies, text := bufio.NewReader(monitor), ""; strings.Count(text, "(qemu)") < 2; {
		more, err := replies.ReadString(')')
		n.check(err, "waiting for the reset")
		text += more
	}
	n.hangUp()
	n.awaitBoot(before)
}

package lab

import (
	"fmt"
	"os/exec"
	"strconv"
)

const (
	secondName = "lab-2"
	secondIP   = "10.87.0.3"
)

// AddNode starts a second node in the cluster of n, and returns a view of it with the same namespace. It has its own
// processes, files and faults, and shares the API server and the registry. Options for the control plane must be unset.
func (n *Node) AddNode(options Options) *Node {
	n.t.Helper()
	n.requirePrivate("a second node")
	options.joins = n
	second := boot(n.t, options)
	second.Namespace = n.Namespace
	n.t.Cleanup(func() {
		if n.t.Failed() {
			second.dumpLogs()
		}
		seats.charge(n.t.Name(), second.Machine.ProcessorTime())
		if err := second.close(); err != nil {
			n.t.Errorf("ending the second node: %v", err)
		}
	})
	return second
}

// join takes over the first node's authority and images, and links the bridges of the two with a veth pair.
func (n *Node) join(first *Node, busybox string) {
	n.t.Helper()
	n.authority, n.Registry = first.authority, first.Registry
	n.serial.Store(1000) // names of cluster-wide objects must differ from the first node's
	// Only the host has PIDs of both. busybox cannot name the peer, which the kernel calls veth0.
	script := `"$0" ip link add second0 type veth; "$0" ip link set veth0 netns "$1"; "$0" ip link set second0 master lab0 up`
	out, err := exec.Command("nsenter", fmt.Sprintf("--net=/proc/%d/ns/net", first.Machine.InitPID),
		busybox, "sh", "-ec", script, busybox, strconv.Itoa(n.Machine.InitPID)).CombinedOutput()
	n.check(err, "linking the nodes: "+string(out))
	n.Run(busybox, "ip", "link", "set", "veth0", "master", "lab0", "up")
}

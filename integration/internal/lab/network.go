package lab

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// BreakNetwork leaves containerd with no CNI configuration, and returns once the kubelet has noticed.
func (n *Node) BreakNetwork() *Fault {
	n.t.Helper()
	n.requirePrivate("a node without a network")
	const file = cniConfigDir + "/10-lab.conflist"
	config := n.ReadFile(file)
	n.Remove(file)
	f := n.newFault(func() { n.WriteFile(file, config) })
	n.Eventually("the node is NotReady", func() error {
		node, err := n.Client.CoreV1().Nodes().Get(context.Background(), n.Name, metav1.GetOptions{})
		if err == nil && slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		}) {
			err = errors.New("it is Ready")
		}
		return err
	})
	return f
}

// MuteResolver has the node's DNS server take queries and answer none, and returns the name of a registry that the
// runtime must look up there.
func (n *Node) MuteResolver() (registry string) {
	n.t.Helper()
	n.requirePrivate("a mute resolver")
	server, err := n.Machine.ListenUDP("127.0.0.1:53")
	n.check(err, "opening the resolver's port")
	n.t.Cleanup(func() { _ = server.Close() })
	n.WriteFile("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
	registry = "far.lab"
	n.WriteFile(registriesDir+"/"+registry+"/hosts.toml", fmt.Sprintf("server = %[1]q\n[host.%[1]q]\n", "http://"+registry))
	if Runtime == CRIO {
		n.writeCRIORegistries(registry)
		n.Signal(CRIO, syscall.SIGHUP)
	}
	return registry
}

// DropPort has the node's firewall drop what the node sends to a TCP port. It also installs nft there.
func (n *Node) DropPort(port int) *Fault {
	n.t.Helper()
	n.requirePrivate("a firewall")
	const nft = "/usr/local/bin/nft"
	n.WriteFile(nft, fmt.Sprintf("#!/bin/sh\nLD_LIBRARY_PATH=%[1]s exec %[1]s/nft \"$@\"\n", Tool(n.t, "nft")))
	n.Run("chmod", "+x", nft)
	n.Run(nft, fmt.Sprintf("add table ip lab; add chain ip lab out { type filter hook output priority 0; }; add rule ip lab out tcp dport %d drop", port))
	return n.newFault(func() { n.Run(nft, "delete table ip lab") })
}

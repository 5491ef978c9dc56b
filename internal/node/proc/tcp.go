package proc

import (
	"net"
	"net/netip"
	"slices"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// TCP is the part of a network namespace's sockets that tells why a connection is not made.
type TCP struct {
	// Listeners has, for each address, how many connections wait to be accepted.
	Listeners map[netip.AddrPort]int
	// SynSent has the far ends that are yet to answer.
	SynSent []netip.AddrPort
}

func (fs FS) tcpSockets(pid int) (procfs.NetTCP, error) {
	own, err := procfs.NewFS(fs.Path(pid, ""))
	if err != nil {
		return nil, err
	}
	v4, err := own.NetTCP() //nolint:staticcheck // netlink would need a thread inside the namespace
	v6, _ := own.NetTCP6()  //nolint:staticcheck // likewise; the kernel may have no IPv6
	return slices.Concat(v4, v6), err
}

// TCPPeers is Peers for the TCP connections in any process's network namespace.
func (fs FS) TCPPeers(pid int) map[string]Peer {
	peers := map[string]Peer{}
	sockets, _ := fs.tcpSockets(pid)
	for _, s := range sockets {
		if s.RemPort != 0 && s.Inode != 0 {
			peers[socketName(s.Inode)] = Peer{Address: addrPort(s.RemAddr, s.RemPort).String()}
		}
	}
	return peers
}

// TCP reads the network namespace of a process.
func (fs FS) TCP(pid int) (TCP, error) {
	sockets, err := fs.tcpSockets(pid)
	tcp := TCP{Listeners: map[netip.AddrPort]int{}}
	for _, s := range sockets {
		switch s.St {
		case unix.BPF_TCP_LISTEN:
			tcp.Listeners[addrPort(s.LocalAddr, s.LocalPort)] += int(s.RxQueue)
		case unix.BPF_TCP_SYN_SENT:
			tcp.SynSent = append(tcp.SynSent, addrPort(s.RemAddr, s.RemPort))
		}
	}
	return tcp, err
}

func addrPort(ip net.IP, port uint64) netip.AddrPort {
	address, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(address.Unmap(), uint16(port))
}

// NeverDialled reports whether the network namespace of a process has yet to accept or refuse a TCP connection.
func (fs FS) NeverDialled(pid int) bool {
	p, err := fs.lib.Proc(pid)
	if err != nil {
		return false
	}
	counts, err := p.Snmp()
	zero := func(count *float64) bool { return count != nil && *count == 0 }
	return err == nil && zero(counts.PassiveOpens) && zero(counts.OutRsts)
}

package proc

import (
	"net"
	"net/netip"
	"regexp"
	"slices"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// An IPSocket is a TCP socket, or a UDP socket that is connected.
type IPSocket struct {
	// Name is the one among its owner's descriptors. A connection that is not accepted yet has no owner.
	Name          string
	Local, Remote netip.AddrPort
	// Listens is set for a TCP listener, and Backlog counts the connections that it has not accepted.
	Listens bool
	Backlog int
	// Unanswered is set while the far end has not answered a SYN.
	Unanswered bool
}

// Unaccepted is the Name of a connection that no process has.
const Unaccepted = "socket:[0]"

// net is the proc filesystem in which a process's network namespace is the one at hand.
func (fs FS) net(pid int) procfs.FS {
	lib, err := procfs.NewFS(fs.Path(pid, ""))
	if err != nil {
		lib, _ = procfs.NewFS(fs.NodePath("sys")) // the process is gone, and this directory has no tables
	}
	return lib
}

// IPSockets reads the network namespace of a process, once for all its processes. Callers must not change the list.
func (v *View) IPSockets(pid int) []IPSocket {
	return v.ipSockets.get(v.Link(pid, "ns/net"), func() (sockets []IPSocket) {
		lib := v.net(pid)
		// A table is missing if the process has ended, or the kernel has no IPv6.
		tcp4, _ := lib.NetTCP()  //nolint:staticcheck // netlink would need a thread inside the namespace
		tcp6, _ := lib.NetTCP6() //nolint:staticcheck // likewise
		udp4, _ := lib.NetUDP()
		udp6, _ := lib.NetUDP6()
		for _, s := range slices.Concat(tcp4, tcp6, procfs.NetTCP(udp4), procfs.NetTCP(udp6)) {
			if listens := s.St == unix.BPF_TCP_LISTEN; listens || s.RemPort != 0 && s.St != unix.BPF_TCP_TIME_WAIT {
				sockets = append(sockets, IPSocket{
					Name: socketName(s.Inode), Local: addrPort(s.LocalAddr, s.LocalPort), Remote: addrPort(s.RemAddr, s.RemPort),
					Listens: listens, Backlog: int(s.RxQueue), Unanswered: s.St == unix.BPF_TCP_SYN_SENT,
				})
			}
		}
		return sockets
	})
}

func addrPort(ip net.IP, port uint64) netip.AddrPort {
	address, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(address.Unmap(), uint16(port))
}

// Traffic is what a network namespace has counted since it was made.
type Traffic struct {
	// Of TCP: connections that were dialled, of those that were refused, segments sent again, and connections from others.
	Dialled, Refused, Resent, Incoming float64
	// Of UDP, which is mostly DNS: datagrams that were sent and received.
	Queries, Answers float64
}

// Traffic reads the counters of a process's network namespace.
func (fs FS) Traffic(pid int) (Traffic, bool) {
	p, err := fs.lib.Proc(pid)
	if err != nil {
		return Traffic{}, false
	}
	c, err := p.Snmp()
	if err != nil || slices.Contains([]*float64{c.ActiveOpens, c.AttemptFails, c.RetransSegs, c.PassiveOpens, c.OutRsts, c.Udp.OutDatagrams, c.Udp.InDatagrams}, nil) {
		return Traffic{}, false
	}
	return Traffic{*c.ActiveOpens, *c.AttemptFails, *c.RetransSegs, *c.PassiveOpens + *c.OutRsts, *c.Udp.OutDatagrams, *c.Udp.InDatagrams}, true
}

// closedConnection matches an entry of nf_conntrack, and captures where the connection went and who answered.
var closedConnection = regexp.MustCompile(` CLOSE src=\S+ dst=(\S+) sport=\d+ dport=(\d+) (?:\S+ )*?src=(\S+) dst=\S+ sport=(\d+) `)

// Reset returns the address of a connection that has just been reset in a process's network namespace, and the address
// that answered, which differs if a rule redirected it. The kernel tracks connections only where there are such rules.
func (fs FS) Reset(pid int) (dialled, answered string) {
	if m := closedConnection.FindStringSubmatch(read(fs.Path(pid, "net/nf_conntrack"))); m != nil {
		return net.JoinHostPort(m[1], m[2]), net.JoinHostPort(m[3], m[4])
	}
	return "", ""
}

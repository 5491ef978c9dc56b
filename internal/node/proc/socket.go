package proc

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/mdlayher/netlink"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/text/lazy"
)

// From linux/unix_diag.h, which x/sys leaves out.
const (
	showName, showPeer, showPending = 0x1, 0x4, 0x8
	attrName, attrPeer, attrPending = 0, 2, 3

	requestSize, replySize = 24, 16
)

// SS_CONNECTED and __SO_ACCEPTCON, as /proc/net/unix shows them.
const connected, listening = 3, 1 << 16

// Peer is the far end of a connection.
type Peer struct {
	Address string
	// Socket is the name that the far end has among its owner's descriptors; empty if that is not known.
	Socket string
	// Unaccepted is set while the server has not taken the connection. Socket is then its listener.
	Unaccepted bool
}

// Peers returns the far end of each unix client in the caller's network namespace, by the name that the client's socket
// has among descriptors. Callers must not change the map.
func (v *View) Peers() map[string]Peer { return v.peers() }

// PeersOf is Peers for the network namespace of any process. The kernel pairs the ends only for a caller in the same
// namespace, so in another they are known only if all clients have dialled one name.
func (v *View) PeersOf(pid int) map[string]Peer {
	if v.Link(pid, "ns/net") == v.Link(os.Getpid(), "ns/net") {
		return v.Peers()
	}
	var clients []string
	var servers []Peer
	for _, row := range v.unixTable(pid) {
		if row.Flags != listening && row.Path != "" {
			servers = append(servers, Peer{Address: row.Path, Socket: socketName(row.Inode), Unaccepted: row.Inode == 0})
		} else if row.State == connected {
			clients = append(clients, socketName(row.Inode))
		}
	}
	peers := map[string]Peer{}
	if len(clients) != len(servers) || slices.ContainsFunc(servers, func(p Peer) bool { return p.Address != servers[0].Address }) {
		return peers
	}
	for _, client := range clients {
		if servers[0].Unaccepted {
			servers[0].Socket = v.unixListener(servers[0].Address)
		}
		peers[client] = servers[0]
	}
	return peers
}

// unixListener is empty unless exactly one socket on the node listens under that name.
func (v *View) unixListener(name string) string {
	var found []string
	for _, pids := range v.Networks() {
		for _, row := range v.unixTable(pids[0]) {
			if row.Flags == listening && row.Path == name {
				found = append(found, socketName(row.Inode))
			}
		}
	}
	if len(found) != 1 {
		return ""
	}
	return found[0]
}

// Networks returns the processes in each network namespace.
func (v *View) Networks() map[string][]int {
	networks := map[string][]int{}
	for _, pid := range v.PIDs() {
		if network := v.Link(pid, "ns/net"); network != "" {
			networks[network] = append(networks[network], pid)
		}
	}
	return networks
}

// unixTable lists the unix stream sockets of a process's network namespace.
func (v *View) unixTable(pid int) []*procfs.NetUNIXLine {
	return v.unixTables.get(v.Link(pid, "ns/net"), func() []*procfs.NetUNIXLine {
		table, err := v.net(pid).NetUNIX()
		if err != nil {
			return nil
		}
		return slices.DeleteFunc(table.Rows, func(row *procfs.NetUNIXLine) bool { return row.Type != unix.SOCK_STREAM })
	})
}

// UnixConnections returns the connected sockets of a process's network namespace, by their names among descriptors. Each
// has the name of the listener that accepted it, and a client has none.
func (v *View) UnixConnections(pid int) map[string]string {
	names := map[string]string{}
	for _, row := range v.unixTable(pid) {
		if row.State == connected {
			names[socketName(row.Inode)] = row.Path
		}
	}
	return names
}

func socketName(inode uint64) string { return "socket:[" + strconv.FormatUint(inode, 10) + "]" }

type unixSocket struct {
	inode, peer uint32
	name        string
	pending     []uint32 // of a listener: the clients that it has not accepted yet
}

// unixPeers asks the kernel over netlink, as ss does: /proc/net/unix does not pair the ends.
func unixPeers() map[string]Peer {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil
	}
	defer conn.Close()
	request := [requestSize]byte{unix.AF_UNIX}
	binary.NativeEndian.PutUint32(request[4:], ^uint32(0)) // in any state
	binary.NativeEndian.PutUint32(request[12:], showName|showPeer|showPending)
	header := netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump}
	replies, _ := conn.Execute(netlink.Message{Header: header, Data: request[:]}) // a kernel without unix_diag has none
	peers := map[string]Peer{}
	for _, reply := range replies {
		// An accepted socket bears its listener's name.
		s := parseUnixSocket(reply.Data)
		for _, client := range append(s.pending, s.peer) {
			if s.name != "" && client != 0 {
				peers[socketName(uint64(client))] = Peer{Address: s.name, Socket: socketName(uint64(s.inode)), Unaccepted: client != s.peer}
			}
		}
	}
	return peers
}

func parseUnixSocket(data []byte) (s unixSocket) {
	if len(data) < replySize || data[1] != unix.SOCK_STREAM && data[1] != unix.SOCK_SEQPACKET {
		return s
	}
	s.inode = binary.NativeEndian.Uint32(data[4:])
	for attrs, err := netlink.NewAttributeDecoder(data[replySize:]); err == nil && attrs.Next(); {
		switch attrs.Type() {
		case attrName:
			s.name = strings.ReplaceAll(attrs.String(), "\x00", "@")
		case attrPeer:
			s.peer = attrs.Uint32()
		case attrPending:
			for list := attrs.Bytes(); len(list) >= 4; list = list[4:] {
				s.pending = append(s.pending, binary.NativeEndian.Uint32(list))
			}
		}
	}
	return s
}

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
var closedConnection = lazy.Regexp(` CLOSE src=\S+ dst=(\S+) sport=\d+ dport=(\d+) (?:\S+ )*?src=(\S+) dst=\S+ sport=(\d+) `)

// Reset returns the address of a connection that has just been reset in a process's network namespace, and the address
// that answered, which differs if a rule redirected it. The kernel tracks connections only where there are such rules.
func (fs FS) Reset(pid int) (dialled, answered string) {
	if m := closedConnection().FindStringSubmatch(read(fs.Path(pid, "net/nf_conntrack"))); m != nil {
		return net.JoinHostPort(m[1], m[2]), net.JoinHostPort(m[3], m[4])
	}
	return "", ""
}

package proc

import (
	"encoding/binary"
	"maps"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// From linux/unix_diag.h, which x/sys leaves out.
const (
	showName, showPeer, showPending = 0x1, 0x4, 0x8
	attrName, attrPeer, attrPending = 0, 2, 3

	requestSize, replySize = 24, 16
)

// Peer is the far end of a connection.
type Peer struct {
	Address string
	// Socket is the name that the far end has among its owner's descriptors; empty if it is on another machine.
	Socket string
}

// Peers returns the far end of each client's connection in the caller's network namespace, by the name that the
// client's socket has among descriptors.
func (v *View) Peers() map[string]Peer {
	peers := unixPeers(v.unixSockets())
	maps.Copy(peers, v.TCPPeers(os.Getpid()))
	return peers
}

// UnixEnd is one end of a unix connection. Name is that of the listener that accepted it, if one did. Far is the other
// end's name among its owner's descriptors.
type UnixEnd struct{ Name, Far string }

// UnixEnds returns the unix stream sockets of the caller's network namespace, by their names among descriptors.
func (v *View) UnixEnds() map[string]UnixEnd {
	ends := map[string]UnixEnd{}
	for _, s := range v.unixSockets() {
		end := UnixEnd{Name: s.name}
		if s.peer != 0 {
			end.Far = socketName(uint64(s.peer))
		}
		ends[socketName(uint64(s.inode))] = end
	}
	return ends
}

// UnixConnections is UnixEnds for the connected sockets of a process's network namespace, with only their Name.
func (fs FS) UnixConnections(pid int) map[string]string {
	const connected = 3 // SS_CONNECTED
	lib, err := procfs.NewFS(fs.Path(pid, ""))
	if err != nil {
		return nil
	}
	table, err := lib.NetUNIX()
	if err != nil {
		return nil
	}
	names := map[string]string{}
	for _, row := range table.Rows {
		if row.Type == unix.SOCK_STREAM && row.State == connected {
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

func unixPeers(sockets []unixSocket) map[string]Peer {
	peers := map[string]Peer{}
	for _, s := range sockets {
		if s.name == "" {
			continue
		}
		// An accepted socket bears its listener's name.
		for _, client := range append(s.pending, s.peer) {
			if client != 0 {
				peers[socketName(uint64(client))] = Peer{Address: s.name, Socket: socketName(uint64(s.inode))}
			}
		}
	}
	return peers
}

// dumpUnixSockets asks the kernel over netlink, as ss does: /proc/net/unix does not pair the ends.
func dumpUnixSockets() []unixSocket {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)

	request := make([]byte, unix.NLMSG_HDRLEN+requestSize)
	order, body := binary.NativeEndian, request[unix.NLMSG_HDRLEN:]
	order.PutUint32(request, unix.NLMSG_HDRLEN+requestSize)
	order.PutUint16(request[4:], unix.SOCK_DIAG_BY_FAMILY)
	order.PutUint16(request[6:], unix.NLM_F_REQUEST|unix.NLM_F_DUMP)
	body[0] = unix.AF_UNIX
	order.PutUint32(body[4:], ^uint32(0)) // in any state
	order.PutUint32(body[12:], showName|showPeer|showPending)
	if unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}) != nil {
		return nil
	}

	var sockets []unixSocket
	buf := make([]byte, 64<<10)
	for {
		n, _, err := unix.Recvfrom(fd, buf, 0)
		if err != nil {
			return sockets
		}
		messages, err := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil {
			return sockets
		}
		for _, m := range messages {
			if m.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
				return sockets
			}
			sockets = append(sockets, parseUnixSocket(m.Data))
		}
	}
}

func parseUnixSocket(data []byte) unixSocket {
	if len(data) < replySize {
		return unixSocket{}
	}
	order := binary.NativeEndian
	var s unixSocket
	if data[1] != unix.SOCK_STREAM && data[1] != unix.SOCK_SEQPACKET {
		return s
	}
	s.inode = order.Uint32(data[4:])
	for attrs := data[replySize:]; len(attrs) >= unix.SizeofRtAttr; {
		size := int(order.Uint16(attrs))
		if size < unix.SizeofRtAttr || size > len(attrs) {
			break
		}
		value := attrs[unix.SizeofRtAttr:size]
		switch kind := order.Uint16(attrs[2:]); {
		case kind == attrName:
			s.name = strings.ReplaceAll(strings.TrimRight(string(value), "\x00"), "\x00", "@")
		case kind == attrPeer && len(value) == 4:
			s.peer = order.Uint32(value)
		case kind == attrPending:
			for ; len(value) >= 4; value = value[4:] {
				s.pending = append(s.pending, order.Uint32(value))
			}
		}
		attrs = attrs[min((size+3)&^3, len(attrs)):]
	}
	return s
}

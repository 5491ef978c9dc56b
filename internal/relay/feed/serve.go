package feed

import (
	"bufio"
	"encoding/json"
	"io"
	"net"

	"github.com/crilens/crilens/internal/node/socket"
)

// Serve answers one observer until it leaves, sends what is no request, or the connection is closed.
func (t *Table) Serve(conn net.Conn) {
	pid := socket.PeerPID(conn)
	defer t.disconnected(pid)
	t.serve(pid, conn)
}

func (t *Table) serve(pid int, conn io.ReadWriter) {
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, maxRequest)
	out := json.NewEncoder(conn)
	for lines.Scan() {
		var req request
		// Another version's fields may not fit this one's, which does not keep its number from being read.
		if err := json.Unmarshal(lines.Bytes(), &req); err != nil || req.Version != Version {
			if req.Version != Version {
				_ = out.Encode(state{Version: Version}) // the observer says what is wrong
			}
			return
		}
		t.cut(req.Cuts)
		if out.Encode(t.read(pid, req.From)) != nil {
			return
		}
	}
}

package control

import (
	"bytes"
	"encoding/json"
	"net"
	"strings"
	"testing"
)

// FuzzRequest checks that whatever is sent gets one short reply, and that only JSON within the limit is acted on.
func FuzzRequest(f *testing.F) {
	f.Add([]byte(`{"op":"reload","force":true}`))
	f.Add([]byte(`{"op":7}`))
	f.Add([]byte(`{"op":"` + strings.Repeat("x", maxRequest) + `"}`))
	f.Add([]byte(strings.Repeat("[", 2*maxRequest)))
	f.Add([]byte("\x1b\xff"))
	f.Fuzz(func(t *testing.T, sent []byte) {
		end, _ := net.Pipe()
		conn, answered := &cannedConn{Conn: end, in: bytes.NewReader(sent)}, 0
		Serve(&oneConn{conn: conn}, func(Request) Reply { answered++; return Reply{} })

		var reply Reply
		if err := json.Unmarshal(conn.out.Bytes(), &reply); err != nil || conn.out.Len() > 2*maxRequest {
			t.Fatalf("the reply is %q: %v", &conn.out, err)
		}
		if read := len(sent) - conn.in.Len(); read > maxRequest {
			t.Errorf("it read %d bytes", read)
		}
		valid := json.NewDecoder(bytes.NewReader(sent[:min(len(sent), maxRequest)])).Decode(new(Request)) == nil
		if valid != (answered == 1) || valid != (reply.Error == "") {
			t.Errorf("valid: %t, acted on %d times, refused with %q", valid, answered, reply.Error)
		}
	})
}

type cannedConn struct {
	net.Conn
	in  *bytes.Reader
	out bytes.Buffer
}

func (c *cannedConn) Read(p []byte) (int, error)  { return c.in.Read(p) }
func (c *cannedConn) Write(p []byte) (int, error) { return c.out.Write(p) }

// oneConn is a listener that closes after its first connection.
type oneConn struct {
	net.Listener
	conn net.Conn
}

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

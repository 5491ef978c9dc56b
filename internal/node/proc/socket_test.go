package proc

import (
	"maps"
	"net"
	"os"
	"slices"
	"testing"
)

func TestPeersBeforeAndAfterAccept(t *testing.T) {
	for _, name := range []string{t.TempDir() + "/s", "@" + t.TempDir()} {
		listener, err := net.Listen("unix", name)
		if err != nil {
			t.Fatal(err)
		}
		defer listener.Close()
		client, err := net.Dial("unix", name)
		if err != nil {
			t.Fatal(err)
		}
		defer client.Close()
		check := func(unaccepted bool) {
			view := Node.View()
			own := slices.Collect(maps.Values(view.Descriptors(os.Getpid(), 1024)))
			if !slices.ContainsFunc(own, func(socket string) bool {
				peer := view.Peers()[socket]
				return peer.Address == name && peer.Unaccepted == unaccepted && slices.Contains(own, peer.Socket)
			}) {
				t.Errorf("no client of %s with Unaccepted %t", name, unaccepted)
			}
		}
		check(true)
		server, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer server.Close()
		check(false)
	}
}

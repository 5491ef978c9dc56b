package plugins

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// The test's own process is the runtime.
func TestLaunchedAndConnectedNRIPluginsAreFound(t *testing.T) {
	must := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "nri") // short enough for a socket
	must(err)
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", dir+"/nri.sock")
	must(err)
	defer listener.Close()
	client, err := net.Dial("unix", dir+"/nri.sock")
	must(err)
	file, err := client.(*net.UnixConn).File()
	must(err)
	server, err := listener.Accept()
	must(err)
	defer server.Close()

	launched, connected, other := exec.Command("sh"), exec.Command("sh"), exec.Command("sh")
	launched.Env, connected.ExtraFiles = []string{"NRI_PLUGIN_SOCKET=3"}, []*os.File{file}
	for _, child := range []*exec.Cmd{launched, connected, other} {
		stdin, _ := child.StdinPipe()
		stdout, _ := child.StdoutPipe()
		must(child.Start())
		defer func() { stdin.Close(); _ = child.Wait() }()
		fmt.Fprintln(stdin, "echo")
		_, err := stdout.Read(make([]byte, 1))
		must(err)
	}
	client.Close()
	file.Close()

	in := evidence.Inspection{Node: &evidence.Node{}, Steps: []evidence.Snapshot{{}}}
	add, err := (&NRI{Endpoint: dir + "/nri.sock"}).Gather(t.Context(), proc.Node.View(), in)
	must(err)
	add(&in)
	var got []int
	for _, plugin := range in.Node.Plugins {
		got = append(got, plugin.PID)
	}
	want := []int{launched.Process.Pid, connected.Process.Pid}
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("got %+v, want processes %v", in.Node.Plugins, want)
	}
}

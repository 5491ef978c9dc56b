package plugins

import (
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/crilens/crilens/internal/node/proc"
)

func TestRegistry(t *testing.T) {
	root := t.TempDir()
	listen := func(path string) *net.UnixListener {
		path = root + "/k/" + path
		_ = os.MkdirAll(filepath.Dir(path), 0o755)
		l, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
		if err != nil {
			t.Fatal(err)
		}
		l.SetUnlinkOnClose(false)
		t.Cleanup(func() { _ = l.Close() })
		return l
	}
	var calls atomic.Int32
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		calls.Add(1)
		var fields []byte
		for i, text := range []string{"CSIPlugin", "disk", "unix:///k/elsewhere.sock", "1.0.0"} {
			fields = protowire.AppendString(protowire.AppendTag(fields, protowire.Number(i+1), protowire.BytesType), text)
		}
		var reply emptypb.Empty
		reply.ProtoReflect().SetUnknown(fields)
		return stream.SendMsg(&reply)
	}))
	defer server.Stop()
	registrar := listen("plugins_registry/sub/any.sock")
	go func() { _ = server.Serve(registrar) }()
	_ = listen("plugins_registry/gone.sock").Close()
	fs, _ := proc.Open("/proc")
	r := registry{}

	if plugins, dir := r.list(fs.View(), root, "/k"); len(plugins) != 1 || plugins[0].Name != "disk" || !plugins[0].Dead || dir == "" {
		t.Errorf("with no socket of the driver's: %+v in %q", plugins, dir)
	}
	listen("elsewhere.sock")
	if plugins, _ := r.list(fs.View(), root, "/k"); len(plugins) != 1 || plugins[0].Dead || plugins[0].PID != os.Getpid() || calls.Load() != 1 {
		t.Errorf("with one: %+v after %d calls", plugins, calls.Load())
	}
	listen("plugins_registry/silent.sock")
	if plugins, dir := r.list(fs.View(), root, "/k"); len(plugins) != 1 || dir != "" {
		t.Errorf("with a socket that could be any driver's: %+v in %q", plugins, dir)
	}
}

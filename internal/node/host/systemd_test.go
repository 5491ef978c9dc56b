package host

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
)

func TestSystemdThatIsSilentUntilTheLimitNeverPassesForAnswering(t *testing.T) {
	n := newFakeNode(t)
	fs, err := proc.Open(n.dir)
	if err != nil {
		t.Fatal(err)
	}
	root := fs.Path(1, "root")
	for _, dir := range []string{"/sys/fs/cgroup/kubepods.slice", filepath.Dir(managerSocket)} {
		if err := os.MkdirAll(root+dir, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	manager, err := net.Listen("unix", root+managerSocket)
	if err != nil {
		t.Fatal(err)
	}
	defer manager.Close()

	// The end of a greeting would race with the reading of its state.
	for round := range 50 {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(round%2)*time.Millisecond)
		seen := AskSystemd(ctx, fs.View())
		if cancel(); seen.Manager.Silent == 0 {
			t.Fatalf("round %d: a systemd that said nothing counts as answering: %+v", round, seen)
		}
	}
}

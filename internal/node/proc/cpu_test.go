package proc

import (
	"maps"
	"os"
	"testing"
	"testing/fstest"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestQuotasOfCgroupV2(t *testing.T) {
	root := t.TempDir()
	if err := os.CopyFS(root, fstest.MapFS{
		"pod/cpu.max":      {Data: []byte("max 100000\n")},
		"pod/app/cpu.max":  {Data: []byte("2500 50000\n")},
		"pod/app/cpu.stat": {Data: []byte("usage_usec 1\nnr_periods 40\nnr_throttled 39\n")},
	}); err != nil {
		t.Fatal(err)
	}
	got := Mounts{{Root: "/", Point: root, Type: "cgroup2"}}.Hierarchies().Quotas(Cgroups{Unified: "/pod/app"})
	if want := (map[string]evidence.Quota{root + "/pod/app/cpu.max": {Millicores: 50, Periods: 40, Throttled: 39}}); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

package resources

import (
	"os"
	"path"
	"testing"
	"testing/fstest"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestReadsCgroupV2UnderEachDriver(t *testing.T) {
	const uid = "0a1b-2c3d"
	for _, dir := range []string{
		"kubepods/pod0a1b-2c3d",
		"custom/kubepods/burstable/pod0a1b-2c3d",
		"kubepods.slice/kubepods-pod0a1b_2c3d.slice",
		"kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/kubelet-kubepods-besteffort-pod0a1b_2c3d.slice",
	} {
		root, files := t.TempDir(), fstest.MapFS{}
		for name, text := range map[string]string{
			"memory.max": "4096\n", "memory.current": "0\n", "memory.peak": "4096\n", "memory.events": "max 9\noom 2\noom_kill 3\n",
			"pids.max": "max\n", "pids.current": "5\n", "pids.events": "max 4\n", "pids.events.local": "max 0\n",
		} {
			files[path.Join(dir, name)] = &fstest.MapFile{Data: []byte(text)}
		}
		if err := os.CopyFS(root, files); err != nil {
			t.Fatal(err)
		}
		top, dir := findAllPods(root), path.Join(root, dir)
		got := (&Limits{memory: top, pids: top}).read(nil, map[string]bool{uid: true})[uid]
		memory := evidence.Limit{Dir: dir, Max: 4096, Peak: 4096, Counted: true, Refusals: 2, Kills: 3}
		pids := evidence.Limit{Dir: dir, Max: evidence.Unlimited, Current: 5, Counted: true, Refusals: 4}
		if got.Memory == nil || got.PIDs == nil || *got.Memory != memory || *got.PIDs != pids {
			t.Errorf("%s: memory %+v, PIDs %+v", dir, got.Memory, got.PIDs)
		}
	}
}

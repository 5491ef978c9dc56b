package host

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// readSpools keeps the last reading while the disk does not answer.
func (ins *inspection) readSpools(ctx context.Context) []evidence.Spool {
	pattern := ins.node.Runtime.Profile().Spools
	if pattern == "" || ins.runtime == nil || len(ins.steps) == 0 {
		return nil
	}
	pid := ins.runtime.PID
	if read, ok := ins.spoolScans.Do(ctx, ins.pool, ins.runtime.key(), func() []evidence.Spool { return scanSpools(ins.view, pid, pattern) }); ok {
		ins.spools = read
	}
	return ins.spools
}

// scanSpools reads only the sizes of the layers, and which of them the runtime has open.
func scanSpools(view *proc.View, pid int, pattern string) (spools []evidence.Spool) {
	root := view.Path(pid, "root")
	dirs, _ := filepath.Glob(root + pattern) // the pattern is valid
	for _, dir := range dirs {
		spool := evidence.Spool{Name: path.Base(dir), Began: birth(dir).Add(fileClockLag), Read: time.Now()}
		spool.Written = spool.Began
		open := map[string]proc.OpenFile{}
		for fd, target := range view.Descriptors(pid, maxDaemonDescriptors) {
			if path.Dir(target) == strings.TrimPrefix(dir, root) {
				open[path.Base(target)] = view.OpenFile(pid, fd)
			}
		}
		files, _ := os.ReadDir(dir) // the pull may have ended
		for _, file := range files {
			if info, err := file.Info(); err == nil {
				spool.Layers = append(spool.Layers, evidence.Layer{Done: info.Size(), Held: open[file.Name()].Writes, Unpacking: open[file.Name()].Reads})
				if info.ModTime().After(spool.Written) {
					spool.Written = info.ModTime()
				}
			}
		}
		spools = append(spools, spool)
	}
	return spools
}

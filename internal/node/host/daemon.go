package host

import (
	"context"
	"slices"

	"github.com/crilens/crilens/internal/node/socket"
)

var runtimeNames = []string{"containerd", "crio", "cri-dockerd"}

// findRuntime keeps ins.runtime on the process behind the runtime's socket, and ins.scope on where that process runs.
// While the runtime is down, its scope stays what it was, or is taken to be that of PID 1.
func (ins *inspection) findRuntime(ctx context.Context) {
	if ins.runtime != nil && ins.table[ins.runtime.PID] == ins.runtime && !ins.runtime.Dead() {
		return
	}
	listener, _ := socket.Listener(ctx, ins.node.Runtime.Socket) // zero while the runtime is down
	ins.runtime = ins.table[listener]
	// Behind socket activation or another proxy, the listener is not the runtime.
	if ins.runtime != nil && !slices.Contains(runtimeNames, ins.runtime.Comm) {
		if named := ins.namedRuntime(ctx, ins.runtime.PID); named != nil || ins.runtime.PID == 1 {
			ins.runtime = named
		}
	}
	pid := 1
	if ins.runtime != nil {
		pid = ins.runtime.PID
	} else if ins.scope.mounts != "" {
		return
	}
	home, ok := ins.scopeOf(ctx, pid)
	if !ok {
		ins.runtime = nil
	} else if !home.same(ins.scope) {
		ins.scope = home
		for _, p := range ins.table {
			p.id = nil
		}
	}
}

// namedRuntime finds the oldest process with a runtime's name in the same scope as another.
func (ins *inspection) namedRuntime(ctx context.Context, beside int) *process {
	home, _ := ins.scopeOf(ctx, beside)
	var found *process
	for _, p := range ins.table {
		if slices.Contains(runtimeNames, p.Comm) && (found == nil || byAge(p, found) < 0) {
			if there, ok := ins.scopeOf(ctx, p.PID); ok && there.same(home) {
				found = p
			}
		}
	}
	return found
}

func (ins *inspection) scopeOf(ctx context.Context, pid int) (scope, bool) {
	home, _ := ins.scopes.Do(ctx, ins.pool, pid, func() scope { return readScope(ins.view, pid) })
	return home, home.mounts != ""
}

func (t scope) same(o scope) bool {
	return t.mounts == o.mounts && t.uid == o.uid && slices.Equal(t.outer, o.outer)
}

package host

import (
	"context"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// inspectPlugins returns the node's plugins, each with its pod and its processes. It follows a survey.
func (ins *inspection) inspectPlugins(ctx context.Context) []evidence.Plugin {
	plugins := slices.Clone(ins.node.Plugins)
	for i := range plugins {
		plugin := &plugins[i]
		top := ins.table[plugin.PID]
		if top == nil {
			continue
		}
		as := evidence.Process{Head: true}
		if id := ins.identify(ctx, top); id != nil && id.container != "" {
			as.Role, as.ContainerID = evidence.InContainer, id.container
			if held := ins.node.Runtime.Pods[ins.owners[id.container]]; held != nil {
				plugin.Pod = held.Pod
			}
		}
		plugin.Processes = ins.tree(ctx, nil, top, as)
		// An NRI plugin dials the runtime, and is called over that connection.
		if len(plugin.Processes) > 0 && plugin.Socket != "" && plugin.Processes[0].Wait.On == plugin.Socket {
			plugin.Processes[0].Wait = evidence.Wait{}
		}
	}
	return plugins
}

// tree adds a process and its descendants to a list, each with what it waits for.
func (ins *inspection) tree(ctx context.Context, list []evidence.Process, p *process, as evidence.Process) []evidence.Process {
	if p.Dead() || len(list) >= maxProcesses {
		return list
	}
	seen := ins.inspect(ctx, p, as)
	seen.Wait = ins.waitOf(ctx, p)
	list = append(list, seen)
	as.Head, as.Depth = false, as.Depth+1
	for _, child := range p.children {
		list = ins.tree(ctx, list, child, as)
	}
	return list
}

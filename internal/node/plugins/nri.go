package plugins

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	maxRuntimeDescriptors, maxDescriptors = 50_000, 1024
	// searchEvery is how long a search stands. A plugin that connects meanwhile is found by the next.
	searchEvery = 5 * time.Second
)

// NRI finds the NRI plugins that are connected to the runtime. No runtime lists them, so it follows the runtime's
// sockets in /proc, one search at a time. It connects to no plugin, nor to the runtime's NRI socket.
type NRI struct {
	// Endpoint is the runtime's socket.
	Endpoint string
	try.One[connections]
}

// connections has each of the runtime's sockets, by its name among descriptors, with the plugin at its far end. That
// is zero for most.
type connections map[string]evidence.Plugin

// Gather adds to Node.Plugins. If ctx ends first, they are those of the last search.
func (co *NRI) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if !in.NeedsExplaining() {
		return nil, nil
	}
	if earlier, ended := co.Latest(); time.Since(ended) >= searchEvery && !co.Outstanding() {
		runtime, err := socket.Listener(ctx, co.Endpoint)
		if err != nil {
			return nil, err
		}
		co.Start(nil, func() connections { return search(view, runtime, earlier) })
	}
	if !co.Wait(ctx) {
		err = errors.New("the runtime's connections were not read in time")
	}
	found, _ := co.Latest()
	plugins := slices.DeleteFunc(slices.Collect(maps.Values(found)), func(far evidence.Plugin) bool { return far.Kind == "" })
	slices.SortFunc(plugins, func(a, b evidence.Plugin) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.PID, b.PID)) })
	return adding(plugins), err
}

// search looks only into the sockets that are new since the earlier search.
func search(view *proc.View, runtime int, earlier connections) connections {
	found, unknown := connections{}, map[string]bool{}
	for _, target := range view.Descriptors(runtime, maxRuntimeDescriptors) {
		if plugin, known := earlier[target]; known {
			found[target] = plugin
		} else if strings.HasPrefix(target, "socket:") {
			found[target], unknown[target] = evidence.Plugin{}, true
		}
	}
	if len(unknown) == 0 {
		return found
	}

	// Both ends of a connection belong to the client's network namespace, which for a plugin's pod may be its own.
	home, networks := view.Link(runtime, "ns/net"), view.Networks()
	networks[home] = slices.DeleteFunc(networks[home], func(pid int) bool { return pid == runtime })
	// Each shim has a connection that could be a launched plugin's, so the processes are read once for all of them.
	ends, plugins := view.UnixEnds(), sync.OnceValue(func() []int { return launched(view, runtime, networks[home]) })
	for own := range unknown {
		switch end, local := ends[own]; {
		case !local:
			continue
		case end.Far != "" && isNRI(end.Name):
			found[own] = identify(view, holder(view, networks[home], func(s string) bool { return s == end.Far }), end.Name)
		case end.Far != "" && end.Name == "":
			if pid := holder(view, plugins(), func(s string) bool { return s == end.Far }); pid != 0 {
				found[own] = identify(view, pid, "")
			}
		}
		delete(unknown, own)
	}
	delete(networks, home)
	for _, pids := range networks {
		if len(unknown) == 0 {
			break
		}
		// The kernel pairs the ends only for a caller in the same namespace. Clients are the sockets with no name.
		names := view.UnixConnections(pids[0])
		for own, name := range names {
			if unknown[own] && isNRI(name) {
				found[own] = identify(view, holder(view, pids, func(s string) bool { name, ok := names[s]; return ok && name == "" }), name)
			}
			delete(unknown, own)
		}
	}
	return found
}

// isNRI recognises /var/run/nri/nri.sock, also where it has been moved to.
func isNRI(name string) bool {
	return path.Base(name) == "nri.sock" || path.Base(path.Dir(name)) == "nri"
}

// launched returns the plugins that the runtime has started itself, each with one end of a pair of sockets.
func launched(view *proc.View, runtime int, pids []int) (plugins []int) {
	for _, pid := range pids {
		if stat, _ := view.Stat(pid); stat.Parent == runtime && slices.ContainsFunc(view.Environ(pid), func(v string) bool { return strings.HasPrefix(v, "NRI_PLUGIN_SOCKET=") }) {
			plugins = append(plugins, pid)
		}
	}
	return plugins
}

// holder returns the only one of the processes that has such a socket, or zero.
func holder(view *proc.View, pids []int, is func(socket string) bool) (found int) {
	for pid := range view.Holders(pids, maxDescriptors, is) {
		if found != 0 {
			return 0
		}
		found = pid
	}
	return found
}

// identify names a plugin as its library does unless told otherwise: after its program, without the index in front.
// The name is empty if its process is not known.
func identify(view *proc.View, pid int, socket string) evidence.Plugin {
	plugin := evidence.Plugin{Kind: evidence.NRIPlugin, PID: pid, Socket: safetext.Message(socket)}
	if exe := view.Link(pid, "exe"); exe != "" {
		plugin.Name = path.Base(exe)
		if index, name, ok := strings.Cut(plugin.Name, "-"); ok && len(index) == 2 && strings.Trim(index, "0123456789") == "" {
			plugin.Name = name
		}
		plugin.Name = safetext.Name(plugin.Name)
	}
	return plugin
}

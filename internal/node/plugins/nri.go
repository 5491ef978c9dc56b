package plugins

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
)

const maxRuntimeDescriptors, maxDescriptors = 50_000, 1024

// NRI finds the NRI plugins that are connected to the runtime. No runtime lists them, so it follows the runtime's
// children and sockets in /proc. It connects to no plugin, nor to the runtime's NRI socket.
type NRI struct {
	// Endpoint is the runtime's socket.
	Endpoint string
	// known are those of the last search.
	known connections
}

// connections has each of the runtime's sockets, by its name among descriptors, with the plugin at its far end. That
// is zero for most.
type connections map[string]evidence.Plugin

// Gather adds to Node.Plugins.
func (co *NRI) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if !in.NeedsExplaining() {
		return nil, nil
	}
	runtime, err := socket.Listener(ctx, co.Endpoint)
	if err != nil {
		return nil, err
	}
	co.known = connected(view, runtime, co.known)
	plugins := slices.DeleteFunc(slices.Collect(maps.Values(co.known)), func(far evidence.Plugin) bool { return far.Kind == "" })
	// The runtime starts some plugins itself, and ends such a one when it disconnects it.
	for _, child := range view.Children(runtime) {
		if slices.ContainsFunc(view.Environ(child.PID), func(v string) bool { return strings.HasPrefix(v, "NRI_PLUGIN_SOCKET=") }) {
			plugins = append(plugins, identify(view, child.PID, ""))
		}
	}
	slices.SortFunc(plugins, func(a, b evidence.Plugin) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.PID, b.PID)) })
	return adding(plugins), nil
}

// connected looks only into the sockets that are new since the earlier search.
func connected(view *proc.View, runtime int, earlier connections) connections {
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
	// Most are in the runtime's, so that comes first.
	home, networks := view.Link(runtime, "ns/net"), view.Networks()
	for _, network := range slices.AppendSeq([]string{home}, maps.Keys(networks)) {
		pids := networks[network]
		if len(unknown) == 0 || len(pids) == 0 {
			break
		}
		names := view.UnixConnections(pids[0])
		for own, name := range names {
			// The kernel pairs the ends only for a caller in the same namespace. In another, any client may be the one.
			isFarEnd := func(socket string) bool {
				if network == home {
					return view.Peers()[socket].Socket == own
				}
				name, ok := names[socket]
				return ok && name == ""
			}
			if unknown[own] && isNRI(name) {
				found[own] = identify(view, holder(view, pids, isFarEnd), name)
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

// holder returns the only one of the processes that has such a socket, or zero.
func holder(view *proc.View, pids []int, is func(socket string) bool) int {
	holders := slices.DeleteFunc(slices.Clone(pids), func(pid int) bool {
		return !slices.ContainsFunc(slices.Collect(maps.Values(view.Descriptors(pid, maxDescriptors))), is)
	})
	if len(holders) != 1 {
		return 0
	}
	return holders[0]
}

var nriIndex = lazy.Regexp(`^\d\d-`)

// identify names a plugin as its library does unless told otherwise: after its program, without the index in front.
// The name is empty if its process is not known.
func identify(view *proc.View, pid int, socket string) evidence.Plugin {
	plugin := evidence.Plugin{Kind: evidence.NRIPlugin, PID: pid, Socket: safetext.Message(socket)}
	if exe := view.Link(pid, "exe"); exe != "" {
		plugin.Name = safetext.Name(nriIndex().ReplaceAllString(path.Base(exe), ""))
	}
	return plugin
}

package diagnose

import (
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
)

var nriPluginHung = Kind{Code: "nri-plugin-hung", Traits: HoldsCall | Hang, Prove: proveNRIPluginHung}

// Parts of the names of functions in the NRI library, which containerd and CRI-O share.
const (
	nriClient     = "/nri/pkg/adaptation.(*plugin)."
	nriAdaptation = "/nri/pkg/adaptation.(*Adaptation)."
	nriServer     = "/nri/pkg/stub.(*stub)."
)

// proveNRIPluginHung explains a call in which the runtime waits for an NRI plugin. It makes one such call at a time,
// for all pods and plugins together.
func proveNRIPluginHung(s evidence.Snapshot) (Cause, bool) {
	work, name := inRuntimeCall(s)
	calls := func(g evidence.Goroutine) bool { return nriCall(g) != "" }
	queues := func(g evidence.Goroutine) bool { return queuesIn(g, nriAdaptation, "/nri.(*local).") }

	var cause Cause
	if own := longestStill(work, calls); own != nil {
		cause = hungRuntimePlugin(s, nriPluginOf(s, *own), *own, nriCall(*own), "")
	} else if i := slices.IndexFunc(work, queues); i < 0 {
		return Cause{}, false
	} else if holder := longestStill(s.Node.Stacks.Runtime, calls); holder != nil {
		cause = behindCall(s, nriPluginOf(s, *holder), work[i], *holder, nriCall(*holder), "the node's one NRI lock")
	} else {
		return Cause{}, false
	}
	cause.Evidence = append(cause.Evidence, Fact{Text: "no pod can start or stop until it answers, or the runtime's plugin_request_timeout passes and the plugin is disconnected"})
	cause.Step = name
	return cause, true
}

// nriCall returns the request that the goroutine has sent to a plugin while it holds the lock, or "".
func nriCall(g evidence.Goroutine) string {
	method := methodOf(g, nriClient)
	if !g.In("/ttrpc.(*Client).") || method == "" || method == "configure" {
		return ""
	}
	// Older versions send all events in one kind of request.
	for _, f := range g.Frames {
		if _, event, ok := strings.Cut(f.Function, nriAdaptation); ok && method == "StateChange" {
			method = event
		}
	}
	return strings.ToUpper(method[:1]) + method[1:]
}

// nriPluginOf returns the plugin that the goroutine is calling.
func nriPluginOf(s evidence.Snapshot, caller evidence.Goroutine) evidence.Plugin {
	plugins := runtimePlugins(s, evidence.NRIPlugin)
	// A plugin may register under another name than its program's, so its own stacks are the better witness.
	serving := slices.DeleteFunc(slices.Clone(plugins), func(p evidence.Plugin) bool {
		return !slices.ContainsFunc(s.Node.Stacks.Plugins, func(g evidence.Goroutine) bool {
			return g.Of.PID == p.PID && slices.Contains([]string{nriCall(caller), "StateChange"}, methodOf(g, nriServer))
		})
	})
	if len(serving) == 1 {
		return serving[0]
	}
	if plugin, ok := namedIn(caller, nriClient, plugins); ok {
		return plugin
	}
	return anyOf(evidence.NRIPlugin, plugins)
}

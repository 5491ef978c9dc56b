package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// A pluginCall is a call that a plugin is proven not to have answered.
type pluginCall struct {
	plugin evidence.Plugin
	// trail ends in the goroutine that made the call. It is zero if none was seen.
	trail trail
	// method and about, such as "volume data", reach the pod's users. about may be empty.
	method, about string
	// since is the earliest that the call was made, or zero. What the plugin ran before then is other work.
	since time.Time
}

// findCall returns the first of the trails that leads to a call to that kind of plugin which stands still.
func findCall(s evidence.Snapshot, kind evidence.PluginKind, trails []trail) (pluginCall, bool) {
	for _, t := range trails {
		for i, g := range t.all() {
			if method := callTo(kind, g); method != "" && !moving(g) {
				t.own, t.behind = t.own[:min(i+1, len(t.own))], t.behind[:max(0, i+1-len(t.own))]
				return pluginCall{plugin: calledBy(s, kind, g), trail: t, method: method, since: s.Node.Now.Add(-s.Age())}, true
			}
		}
	}
	return pluginCall{}, false
}

// callTo returns the method that a goroutine has called on that kind of plugin, or "".
func callTo(kind evidence.PluginKind, g evidence.Goroutine) string {
	switch method := methodOf(g, evidence.PluginClients[kind]...); {
	case method == "":
		return ""
	case kind == evidence.CredentialProvider:
		return "the kubelet's request"
	case kind == evidence.Snapshotter && method == "Walk":
		return "List"
	case kind != evidence.NRIPlugin:
		return method
	case !g.In("/ttrpc.(*Client).") || method == "configure": // that is sent without the lock
		return ""
	case method != "StateChange":
		return strings.ToUpper(method[:1]) + method[1:]
	}
	// Older versions send all events in one kind of request.
	outermost := evidence.Goroutine{Frames: slices.Clone(g.Frames)}
	slices.Reverse(outermost.Frames)
	return methodOf(outermost, nriAdaptation)
}

// methodOf returns the name of the innermost method of one of the types that the goroutine is in, or "". Each ends in a dot.
func methodOf(g evidence.Goroutine, receivers ...string) (method string) {
	f, _ := g.FrameIn(receivers...)
	for _, receiver := range receivers {
		if _, after, found := strings.Cut(f.Function, receiver); found {
			method, _, _ = strings.Cut(after, ".")
		}
	}
	return method
}

// calledBy returns the plugin that a goroutine is calling. If nothing shows which of several it is, the name has them all.
func calledBy(s evidence.Snapshot, kind evidence.PluginKind, g evidence.Goroutine) evidence.Plugin {
	plugins := slices.DeleteFunc(slices.Clone(s.Node.Plugins), func(p evidence.Plugin) bool { return p.Kind != kind })
	narrow := func(fits func(evidence.Plugin) bool) {
		if slices.ContainsFunc(plugins, fits) {
			plugins = slices.DeleteFunc(plugins, func(p evidence.Plugin) bool { return !fits(p) })
		}
	}
	// A pod's own worker calls only the plugins of that pod.
	narrow(func(p evidence.Plugin) bool { return g.In(".podWorkerLoop") && usesPlugin(s, p.Name) })
	// An NRI plugin may register under another name than its program's, so its own stacks are the better witness.
	narrow(func(p evidence.Plugin) bool {
		return slices.ContainsFunc(s.Node.Stacks.Plugins, func(in evidence.Goroutine) bool {
			return in.Of.PID == p.PID && slices.Contains([]string{callTo(kind, g), "StateChange"}, methodOf(in, "/nri/pkg/stub.(*stub)."))
		})
	})
	for _, f := range g.Frames {
		if !f.In(append([]string{snapshotRecords, "/devicemanager.(*ManagerImpl)."}, evidence.PluginClients[kind]...)...) {
			continue
		}
		// The runtime's client points at its plugin's name, nearer than at any other. The kubelet's loops over them all.
		nearest := f.Arguments
		if g.Role == evidence.AsRuntime {
			nearest = slices.Concat(nearest, f.Names)
		}
		for _, name := range nearest {
			narrow(func(p evidence.Plugin) bool { return p.Name == name })
		}
		narrow(func(p evidence.Plugin) bool { return slices.Contains(f.Names, p.Name) })
	}
	var names []string
	for _, p := range plugins {
		names = append(names, p.Name)
	}
	if names = slices.Compact(names); len(names) == 0 || slices.Contains(names, "") {
		return evidence.Plugin{Kind: kind, Name: "(name unknown)"}
	} else if len(names) > 1 {
		return evidence.Plugin{Kind: kind, Name: strings.Join(names, " or ")}
	}
	return plugins[0]
}

func usesPlugin(s evidence.Snapshot, name string) bool {
	return len(claimsOf(s.Recorded, name)) > 0 || slices.ContainsFunc(s.Providers, func(use evidence.ProviderUse) bool { return use.Provider == name }) ||
		slices.ContainsFunc(s.Specs(), func(c corev1.Container) bool {
			_, wanted := c.Resources.Limits[corev1.ResourceName(name)]
			return wanted
		})
}

// cause follows the call from its caller into the plugin, and on to what that waits for.
func (call pluginCall) cause(s evidence.Snapshot) Cause {
	const slack = 2 * time.Second // the API has whole seconds
	plugin, cause := call.plugin, aboutPlugin(s, call.plugin)
	cause.Summary = pluginTitle(plugin) + " has not answered " + call.method + when(call.about != "", " for "+call.about) +
		when(len(call.trail.behind) > 0 && !call.trail.loop, ", and the pod waits behind that call")
	request := waitfor.Hop{Edge: waitfor.Edge{To: waitfor.Key{Kind: waitfor.Call}}, Node: waitfor.Node{Name: pluginTitle(plugin) + ", in " + call.method}}
	var path waitfor.Path
	if len(call.trail.all()) > 0 {
		path, request.Verb, request.Proof = call.trail.path(s), waitfor.WaitsFor, waitfor.Stack
		// The functions further in are those of any call.
		caller := call.trail.all().last()
		if client, ok := caller.FrameIn(evidence.PluginClients[plugin.Kind]...); ok {
			at := len(call.trail.all()) - 1
			path[at].Name = strings.Replace(path[at].Name, functionOf(caller).Short(), client.Short(), 1)
		}
	}
	if !call.since.IsZero() {
		request.Began = call.since.Add(-slack)
	}
	if path = append(path, request); plugin.Process.PID == 0 {
		return cause.along(s, path)
	}
	served := waitfor.Edge{To: plugin.Process.Key, Verb: waitfor.ServedBy, Proof: waitfor.Record}
	if plugin.Kind == evidence.CredentialProvider {
		served.Verb = waitfor.WaitsFor // it is run for the one call, and has no other work
	}
	whole := onward(s, path, served, plugin.Process.Party())
	cause.Summary += itsCondition(s, whole[len(path):])
	return cause.along(s, whole)
}

// aboutPlugin is a cause with no summary yet. It says where the plugin runs, and how to look at it.
func aboutPlugin(s evidence.Snapshot, plugin evidence.Plugin) Cause {
	kind := string(plugin.Kind)
	cause := Cause{Advice: "ask the node's operator to check " + pluginTitle(plugin), Culprit: kind + ":" + plugin.Name}
	where := Fact{Text: fmt.Sprintf("no process was found behind the %s's socket, %s", kind, plugin.Socket), PID: plugin.PID, Path: plugin.Socket}
	switch {
	case plugin.Pod.Name != "":
		where.Text = fmt.Sprintf("the %s is pod %s (process %d)", kind, plugin.Pod, plugin.PID)
		cause.OperatorAdvice = "check the " + kind + ", and restart its pod if it is stuck; for its whole log"
		cause.Command = command("kubectl", "-n", plugin.Pod.Namespace, "logs", plugin.Pod.Name, "--all-containers", "--since", "5m")
	case plugin.PID != 0:
		where.Text = fmt.Sprintf("the %s is %s (%d), which runs in no pod", kind, cmp.Or(plugin.Process.Name, "process"), plugin.PID)
		cause.OperatorAdvice, cause.Command = "check the "+kind+", and see what its process is doing", showPIDs(plugin.PID)
	case plugin.Kind == evidence.Snapshotter || plugin.Kind == evidence.NRIPlugin:
		cause.adviseOperator(s, "check the "+kind, evidence.RuntimeLog)
	default:
		cause.adviseOperator(s, "check the "+kind, evidence.KubeletLog)
	}
	if plugin.PID != 0 || plugin.Socket != "" {
		cause.Evidence = []Fact{where}
	}
	return cause
}

func pluginTitle(plugin evidence.Plugin) string {
	return string(plugin.Kind) + " " + safetext.Name(plugin.Name)
}

// proveNRIPluginHung explains a call in which the runtime waits for an NRI plugin. It makes one such call at a time,
// for all pods and plugins together.
func proveNRIPluginHung(s evidence.Snapshot) (Cause, bool) {
	call, hangs := findCall(s, evidence.NRIPlugin, runtimeTrails(s))
	if !hangs {
		return Cause{}, false
	}
	cause := call.cause(s)
	cause.Evidence = append(cause.Evidence, Fact{Text: "no pod can start or stop until it answers, or the runtime's plugin_request_timeout passes and the plugin is disconnected"})
	cause.Step = handledBy(call.trail.own[0])
	return cause, true
}

// proveDevicePluginHung explains a pod that waits for the kubelet's call to a device plugin. The kubelet allocates
// devices in its main loop and with no time limit, so meanwhile it takes in no new pod and no deletion. Only its stacks
// show such a call.
func proveDevicePluginHung(s evidence.Snapshot) (Cause, bool) {
	call, hangs := findCall(s, evidence.DevicePlugin, kubeletTrails(s))
	if !hangs || call.trail.loop && !unadmitted(s) && !stopNotBegun(s) {
		return Cause{}, false
	}
	cause := call.cause(s)
	switch cause.WaitsFor = "a device plugin"; {
	case call.trail.all().in(").syncLoop"):
		cause.Traits = StallsNode | Hang
		cause.Summary += "; until it does, the kubelet admits no pod and begins no deletion"
		cause.OperatorAdvice = "ending the plugin's process frees the kubelet, and fails the pod that it is admitting; " + cause.OperatorAdvice
	// PreStartContainer times out before the budget does, so a retry is not early to call hung.
	case s.WaitingReason() != "CreateContainerConfigError":
		cause.Traits = Hang
	}
	return cause, true
}

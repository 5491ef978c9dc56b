package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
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

// proveCredentialProviderHung explains a pod whose pull has not begun, as the kubelet waits for a login. It goes on to
// explain the failure of the pull that the kubelet then makes without one.
func proveCredentialProviderHung(s evidence.Snapshot) (Cause, bool) {
	if !s.Call.IsZero() || s.Step != step.KubeletWait && s.Step != step.PullImage {
		return Cause{}, false
	}
	if cause, ok := awaitedProvider(s); ok {
		return cause, true
	}
	for _, use := range s.Providers {
		if pulledWithoutLogin(s, use) && !awaitsPull(s) {
			plugin := evidence.Plugin{Kind: evidence.CredentialProvider, Name: use.Provider}
			cause := aboutPlugin(s, plugin)
			cause.Summary = fmt.Sprintf("%s did not answer within %s, and the pull of image %s failed without its login; the kubelet will ask it again",
				pluginTitle(plugin), safetext.Duration(evidence.ProviderLimit), safetext.Name(use.Image))
			cause.adviseOperator(s, "check that the node reaches the provider's identity service", evidence.KubeletLog)
			cause.Evidence = []Fact{failureFact(s)}
			return cause, true
		}
	}
	return Cause{}, false
}

// awaitedProvider goes by the pod's worker where that is seen, and otherwise by a provider that runs for its image. No
// process is found for one that has executed another program, or has left a child holding its output.
func awaitedProvider(s evidence.Snapshot) (Cause, bool) {
	call, seen := findCall(s, evidence.CredentialProvider, kubeletTrails(s))
	if !seen && (len(s.Work) > 0 || !mayAwaitLogin(s)) {
		return Cause{}, false
	}
	for _, use := range s.Providers {
		plugin, _ := s.Node.Plugin(evidence.CredentialProvider, use.Provider)
		if runs := plugin.Process.PID != 0 && standsStill(s, plugin.Process); !runs && (!seen || len(s.Providers) > 1) {
			continue
		}
		cause := pluginCall{plugin: plugin, trail: call.trail, method: "the kubelet's request", about: "image " + safetext.Name(use.Image)}.cause(s)
		if cause.WaitsFor = "a credential provider"; !pulledWithoutLogin(s, use) {
			cause.Traits = Hang
		}
		return cause, true
	}
	return Cause{}, false
}

// mayAwaitLogin reports whether the pod shows no other reason to be without a pull.
func mayAwaitLogin(s evidence.Snapshot) bool {
	return (s.Pull.Phase == "" || s.Pull.Phase == evidence.PullUnseen) && s.InRuntime().Alive() &&
		slices.Contains([]string{"", "ContainerCreating", "PodInitializing", "ErrImagePull", "ImagePullBackOff"}, s.WaitingReason())
}

// pulledWithoutLogin reports whether the pod's last pull failed just after a run of the provider was killed.
func pulledWithoutLogin(s evidence.Snapshot, use evidence.ProviderUse) bool {
	const slack, pullFailsWithin = time.Second, 20 * time.Second
	f := s.Failure
	return !s.Deleting && f.Step == step.PullImage && f.Outcome == step.Error && slices.ContainsFunc(use.Killed, func(killed time.Time) bool {
		return f.At.Sub(killed) > -slack && f.At.Sub(killed) < pullFailsWithin
	})
}

// preparesWithin is how long a pull may be preparing before that alone shows it to wait for its snapshotter.
const preparesWithin = 5 * time.Second

// proveSnapshotterHung explains a pod for which containerd waits for a proxy snapshotter.
func proveSnapshotterHung(s evidence.Snapshot) (Cause, bool) {
	if call, hangs := snapshotterCall(s, runtimeTrails(s)); hangs {
		cause := call.cause(s)
		cause.Step, cause.Traits = handledBy(call.trail.own[0]), cause.Traits|HoldsCall
		return cause, true
	}
	p := s.Pull
	if cause, ok := pullAwaitsSnapshotter(s, p, imageTitle(p)); ok {
		pull := pullCause(p, "", "")
		cause.Evidence, cause.Step, cause.Since = append(cause.Evidence, pull.Evidence...), pull.Step, pull.Since
		return cause, true
	}

	// The kubelet's queue moves on when any of the pulls ahead ends.
	if p.Phase != evidence.PullInQueue || len(p.Ahead) == 0 || !awaitsPull(s) {
		return Cause{}, false
	}
	var cause Cause
	for _, ahead := range slices.Backward(p.Ahead) {
		var ok bool
		if cause, ok = pullAwaitsSnapshotter(s, ahead, "that pull"); !ok {
			return Cause{}, false
		}
	}
	cause.Summary = imageTitle(p) + " is queued behind another pull; " + cause.Summary
	cause.Evidence = append(cause.Evidence, Fact{Text: describePull(p.Ahead[0], s.Node)})
	cause.Step, cause.Traits = step.PullQueue, StallsNode
	return cause, true
}

// pullAwaitsSnapshotter explains a pull that waits for no download. containerd unpacks in goroutines that nothing ties
// to a pod, so the pull's phase has to agree with their stacks.
func pullAwaitsSnapshotter(s evidence.Snapshot, p evidence.Pull, what string) (Cause, bool) {
	preparing := p.Phase == evidence.PullPreparing && p.Idle >= hangsAfter
	if !preparing && p.Phase != evidence.PullUnpacking {
		return Cause{}, false
	}
	s.Pull = p
	unpackers := slices.DeleteFunc(slices.Clone(s.Node.Stacks.Runtime), func(g evidence.Goroutine) bool {
		return !g.In("Unpacker).unpack", "unpacker).unpack") || preparing == (methodOf(g, snapshotRecords) == "Commit")
	})
	if call, hangs := snapshotterCall(s, trails(s, unpackers, evidence.AsRuntime)); hangs {
		if len(call.trail.behind) == 0 {
			call.about = what
		}
		return call.cause(s), true
	}

	plugin, used := find(s.Node.Plugins, func(plugin evidence.Plugin) bool {
		return plugin.Kind == evidence.Snapshotter && usesSnapshotter(s, plugin)
	})
	if !used || !preparing || p.Idle < preparesWithin || len(s.Node.Stacks.Runtime) > 0 {
		return Cause{}, false
	}
	cause := pluginCall{plugin: plugin, method: "Prepare", about: what, since: p.Since}.cause(s)
	text := fmt.Sprintf("for %s the runtime has had the image's manifest and config, and has neither downloaded nor unpacked a layer; it asks the snapshotter first", safetext.Duration(p.Idle))
	cause.Evidence = slices.Insert(cause.Evidence, 0, Fact{Text: text})
	return cause, true
}

// snapshotterCall leaves out the pod's own call to another snapshotter than the one that has the layers of its pull.
func snapshotterCall(s evidence.Snapshot, trails []trail) (pluginCall, bool) {
	for i := range trails {
		call, hangs := findCall(s, evidence.Snapshotter, trails[i:i+1])
		if hangs && (len(call.trail.behind) > 0 || cmp.Or(s.Pull.Snapshotter, call.plugin.Name) == call.plugin.Name) {
			return call, true
		}
	}
	return pluginCall{}, false
}

// usesSnapshotter reports whether the pod's images are known to be unpacked by the plugin. A runtime class can choose
// another than the default.
func usesSnapshotter(s evidence.Snapshot, plugin evidence.Plugin) bool {
	if s.Pull.Snapshotter != "" {
		return s.Pull.Snapshotter == plugin.Name
	}
	if held := s.Node.Runtime.Pods[cmp.Or(s.Pull.Pod.UID, s.Pod.UID)]; held != nil && len(held.Sandboxes) > 0 {
		return plugin.Default && held.Sandboxes[len(held.Sandboxes)-1].Handler == ""
	}
	return plugin.Default && s.API != nil && s.API.Spec.RuntimeClassName == nil
}

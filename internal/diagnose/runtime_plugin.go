package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// The functions in this file serve the causes that name a plugin of the runtime.

// inRuntimeCall returns the runtime's goroutines that work on a call which the step waits for, and that call.
func inRuntimeCall(s evidence.Snapshot) (work []evidence.Goroutine, call step.Name) {
	awaited := false
	for _, g := range s.Work {
		if g.Depth == 0 {
			name := handledBy(g)
			if awaited = g.Role == evidence.AsRuntime && awaitsCall(s, name); awaited {
				call = name
			}
		}
		if awaited && !g.Holds {
			work = append(work, g)
		}
	}
	return work, call
}

// handledBy returns the lifecycle call that a goroutine of the runtime handles, if any.
func handledBy(g evidence.Goroutine) step.Name {
	for _, f := range slices.Backward(g.Frames) {
		if name := step.Name(f.Function[strings.LastIndexByte(f.Function, '.')+1:]); name.Is(step.Lifecycle) && !f.Plumbing() {
			return name
		}
	}
	return ""
}

// awaitsCall reports whether the step cannot end before one of the pod's calls does. The kubelet removes what has
// ended on the side, and a pod seldom waits for that.
func awaitsCall(s evidence.Snapshot, call step.Name) bool {
	inWorker := slices.ContainsFunc(s.Work, func(g evidence.Goroutine) bool {
		return g.Role == evidence.AsKubelet && g.In("."+string(call))
	})
	return s.Step == call || s.MayHide(call) && (!call.Is(step.Removes) || s.API == nil || inWorker)
}

// methodOf returns the name of the innermost method of a type that the goroutine is in, or "". receiver ends in a dot.
func methodOf(g evidence.Goroutine, receiver string) string {
	f, _ := g.FrameIn(receiver)
	_, method, _ := strings.Cut(f.Function, receiver)
	method, _, _ = strings.Cut(method, ".")
	return method
}

// queuesIn reports whether the goroutine waits for a lock that a function with one of these parts in its name wants.
func queuesIn(g evidence.Goroutine, parts ...string) bool {
	if !g.In("sync.(*Mutex).Lock", "sync.(*Mutex).lockSlow", "sync.(*RWMutex).", "sync.runtime_Semacquire") {
		return false
	}
	wanter := g.Frames[g.Innermost()].Function
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(wanter, part) })
}

// longestStill returns the goroutine that has stood still for longest among those that fit, if that makes it hung.
func longestStill(among []evidence.Goroutine, fits func(evidence.Goroutine) bool) (found *evidence.Goroutine) {
	for i, g := range among {
		if g.Still >= hangsAfter && (found == nil || g.Still > found.Still) && fits(g) {
			found = &among[i]
		}
	}
	return found
}

// runtimePlugins returns the node's plugins of one kind.
func runtimePlugins(s evidence.Snapshot, kind evidence.PluginKind) []evidence.Plugin {
	return slices.DeleteFunc(slices.Clone(s.Node.Plugins), func(p evidence.Plugin) bool { return p.Kind != kind })
}

// namedIn returns the plugin whose name is nearest to the innermost frame with that part in its function's name.
func namedIn(g evidence.Goroutine, part string, plugins []evidence.Plugin) (evidence.Plugin, bool) {
	f, _ := g.FrameIn(part)
	for _, name := range f.Names {
		if i := slices.IndexFunc(plugins, func(p evidence.Plugin) bool { return p.Name == name }); i >= 0 {
			return plugins[i], true
		}
	}
	return evidence.Plugin{}, false
}

// anyOf stands for one of the plugins, where nothing shows which.
func anyOf(kind evidence.PluginKind, plugins []evidence.Plugin) evidence.Plugin {
	var names []string
	for _, p := range plugins {
		names = append(names, p.Name)
	}
	switch {
	case len(plugins) == 0 || slices.Contains(names, ""):
		return evidence.Plugin{Kind: kind, Name: "(name unknown)"}
	case len(plugins) == 1:
		return plugins[0]
	}
	return evidence.Plugin{Kind: kind, Name: strings.Join(names, " or ")}
}

// hungRuntimePlugin is hungPlugin for a call of the runtime's. The frames outside the plugin's client are left out, as
// the CRI's handlers have the same names as NRI's requests.
func hungRuntimePlugin(s evidence.Snapshot, plugin evidence.Plugin, caller evidence.Goroutine, call, what string) Cause {
	client := slices.IndexFunc(caller.Frames, func(f evidence.Frame) bool {
		return strings.Contains(f.Function, snapshotterClient) || strings.Contains(f.Function, nriClient)
	})
	caller.Frames = caller.Frames[:client+1]
	return hungPlugin(s, plugin, &caller, call, what)
}

// behindCall is hungPlugin for a pod that waits for a lock, which the runtime keeps while it waits for the plugin.
func behindCall(s evidence.Snapshot, plugin evidence.Plugin, waiter, holder evidence.Goroutine, call, lock string) Cause {
	cause := hungRuntimePlugin(s, plugin, holder, call, "")
	title, halt, _ := strings.Cut(cause.Summary, ";")
	if cause.Summary = title + ", and the pod waits behind that call"; halt != "" {
		cause.Summary += ";" + halt
	}
	text := fmt.Sprintf("that call keeps %s, which this pod waits for in %s", lock, waiter.Frames[waiter.Innermost()].Short())
	if other := s.Node.Runtime.Pods[holder.Pod]; other != nil && holder.Pod != s.Pod.UID {
		text += "; it is for pod " + other.Pod.String()
	}
	cause.Evidence = slices.Insert(cause.Evidence, 1, Fact{Text: text, PID: waiter.Of.PID})
	return cause
}

package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// hungPlugin is the cause for a plugin that is proven not to have answered a call. waiter is the goroutine that made the
// call, or nil if none was seen. what, such as "volume data", may be empty; it reaches the pod's users.
func hungPlugin(s evidence.Snapshot, plugin evidence.Plugin, waiter *evidence.Goroutine, call, what string) Cause {
	cause := aboutPlugin(s, plugin)
	cause.Summary = pluginTitle(plugin) + " has not answered " + call
	if what != "" {
		cause.Summary += " for " + what
	}
	if waiter != nil {
		cause.Evidence = slices.Insert(cause.Evidence, 0, waiterFact(*waiter, call))
	}
	if len(plugin.Processes) == 0 {
		return cause
	}

	c := chainOf(plugin.Processes)
	if i := slices.IndexFunc(c, evidence.Process.Halted); i >= 0 {
		var halt Cause
		halt.noteHalt(c[i], "it")
		if i == 0 {
			cause.Summary += "; " + halt.Summary
		}
		cause.Evidence = append(cause.Evidence, halt.Evidence...)
		cause.OperatorAdvice, cause.Command = halt.OperatorAdvice, halt.Command
		return cause
	}
	wait := c.last().Wait
	if len(c) > 1 || wait.Kind != 0 {
		cause.Evidence = append(cause.Evidence, c.facts(s)...)
	}
	// A daemon keeps connections open that have nothing to do with the call. A program that was run for it does not.
	if ranForCall := len(c) > 1 || plugin.Socket == ""; wait.Kind == evidence.ForLock || wait.Kind != 0 && ranForCall {
		lead, _ := c.advice(true)
		cause.OperatorAdvice = lead + "; " + cause.OperatorAdvice
	}
	return cause
}

// aboutPlugin is a cause with no summary yet. It says where the plugin runs, and how to look at it.
func aboutPlugin(s evidence.Snapshot, plugin evidence.Plugin) Cause {
	kind := string(plugin.Kind)
	cause := Cause{
		Advice:         "ask the node's operator to check " + pluginTitle(plugin),
		OperatorAdvice: "read the " + kind + "'s log",
		Culprit:        kind + ":" + plugin.Name,
	}
	if plugin.PID == 0 {
		cause.OperatorAdvice, cause.Command = "check the "+kind+", and see what its caller has logged", kubeletLog(s, plugin.Name)
		if plugin.Kind == evidence.Snapshotter || plugin.Kind == evidence.NRIPlugin {
			cause.Command = runtimeLog(s, plugin.Name)
		}
	}
	process := evidence.ProcessRef{PID: plugin.PID, Name: "process"}
	pids := []int{plugin.PID}
	if len(plugin.Processes) > 0 {
		process, pids = plugin.Processes[0].Ref(), chainOf(plugin.Processes).pids()
	}
	where := Fact{PID: plugin.PID, Path: plugin.Socket}
	switch {
	case plugin.Pod.Name != "":
		where.Text = fmt.Sprintf("the %s is pod %s (process %d)", kind, plugin.Pod, plugin.PID)
		cause.Command = command("kubectl", "-n", plugin.Pod.Namespace, "logs", plugin.Pod.Name, "--all-containers", "--since", "5m")
	case plugin.PID != 0:
		where.Text = fmt.Sprintf("the %s is %s, which runs in no pod", kind, process)
		cause.OperatorAdvice += ", and see what its processes are doing"
		cause.Command = showPIDs(pids...)
	case plugin.Socket != "":
		where.Text = fmt.Sprintf("no process was found behind the %s's socket, %s", kind, plugin.Socket)
	default:
		return cause
	}
	cause.Evidence = []Fact{where}
	return cause
}

func pluginTitle(plugin evidence.Plugin) string {
	return string(plugin.Kind) + " " + safetext.Name(plugin.Name)
}

// waiterFact names the function that bears the call's name, or else the innermost that is not Go's or an RPC library's.
func waiterFact(g evidence.Goroutine, call string) Fact {
	own := slices.DeleteFunc(slices.Clone(g.Frames), func(f evidence.Frame) bool {
		host, _, found := strings.Cut(f.Function, "/")
		return !found || !strings.Contains(host, ".") || strings.Contains(f.Function, "grpc") || strings.Contains(f.Function, "/ttrpc")
	})
	text := "the " + cmp.Or(string(g.Role), g.Of.Name) + " is waiting"
	if g.Still > 0 {
		text = fmt.Sprintf("the %s has waited at least %s", cmp.Or(string(g.Role), g.Of.Name), safetext.Duration(g.Still))
	}
	if len(own) > 0 {
		frame := own[0]
		for _, f := range own {
			if strings.HasSuffix(f.Function, "."+call) {
				frame = f // the outermost is the caller's own, and those within are generated
			}
		}
		text += " in " + frame.Short()
	}
	return Fact{Text: text, PID: g.Of.PID}
}

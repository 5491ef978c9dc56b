package diagnose

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestRuntimePluginsAreBlamedOnlyForPodsThatWaitForThem(t *testing.T) {
	const containerd, nri = "github.com/containerd/containerd/v2/", "github.com/containerd/nri/pkg/"
	stack := func(functions ...string) evidence.Goroutine {
		g := evidence.Goroutine{Role: evidence.AsRuntime, Still: 5 * time.Second}
		for _, f := range functions {
			function, name, _ := strings.Cut(f, " ")
			g.Frames = append(g.Frames, evidence.Frame{Function: function, Names: strings.Fields(name)})
		}
		return g
	}
	var (
		client   = containerd + "core/snapshots/proxy.(*proxySnapshotter)."
		records  = containerd + "core/metadata.(*snapshotter)."
		update   = containerd + "core/metadata.(*DB).Update"
		handler  = containerd + "internal/cri/server.(*criService)."
		unpacker = containerd + "core/unpack.(*Unpacker).unpack"

		creates  = stack(client+"Prepare soci", records+"createSnapshot", handler+"CreateContainer")
		prepares = stack(client+"Prepare soci", records+"createSnapshot", unpacker)
		commits  = stack(client+"Commit soci", update, records+"Commit", unpacker)
		collects = stack(client+"Remove soci", records+"garbageCollect")
		measures = stack(client+"Usage soci", records+"Usage")
		removes  = stack("sync.(*RWMutex).RLock", records+"Remove", handler+"RemoveContainer")
		writes   = stack("sync.(*Mutex).Lock", "go.etcd.io/bbolt.(*DB).beginRWTx", update, handler+"CreateContainer")

		adjusts = stack("github.com/containerd/ttrpc.(*Client).Call", nri+"adaptation.(*plugin).createContainer balloons", handler+"CreateContainer")
		tells   = stack("github.com/containerd/ttrpc.(*Client).Call", nri+"adaptation.(*plugin).StateChange",
			nri+"adaptation.(*Adaptation).StateChange", nri+"adaptation.(*Adaptation).RunPodSandbox", handler+"RunPodSandbox")
		stops = stack("sync.(*Mutex).Lock", containerd+"internal/nri.(*local).StopContainer", handler+"StopContainer")
	)
	brief := adjusts
	brief.Still = time.Second
	own := func(g evidence.Goroutine) func(*evidence.Snapshot) {
		return func(s *evidence.Snapshot) {
			s.Work, s.Node.Stacks.Runtime = append(s.Work, g), append(s.Node.Stacks.Runtime, g)
		}
	}
	other := func(g evidence.Goroutine) func(*evidence.Snapshot) {
		return func(s *evidence.Snapshot) { s.Node.Stacks.Runtime = append(s.Node.Stacks.Runtime, g) }
	}
	pull := func(phase evidence.PullPhase, snapshotter string) func(*evidence.Snapshot) {
		return func(s *evidence.Snapshot) {
			s.Pull = evidence.Pull{Phase: phase, Image: "web", Snapshotter: snapshotter, Idle: time.Minute}
		}
	}
	onKata := func(s *evidence.Snapshot) {
		s.Node.Runtime.Pods[s.Pod.UID].Sandboxes = []evidence.Sandbox{{Ready: true, Handler: "kata"}}
	}
	onDefault := func(s *evidence.Snapshot) {
		s.Node.Runtime.Pods[s.Pod.UID].Sandboxes = []evidence.Sandbox{{Ready: true}}
	}
	serving := func(s *evidence.Snapshot) {
		g := stack(nri + "stub.(*stub).StateChange")
		g.Of.PID = 31
		s.Node.Stacks.Plugins = []evidence.Goroutine{g}
	}

	// An empty want is any cause that names no plugin.
	for name, c := range map[string]struct {
		seen evidence.Snapshot
		want string
	}{
		"own call":                   {inCall(step.CreateContainer, own(creates)), "snapshotter soci has not answered Prepare"},
		"another pod's call":         {inCall(step.CreateContainer, other(creates)), ""},
		"pull prepares":              {inCall(step.PullImage, pull(evidence.PullPreparing, ""), other(prepares)), "soci has not answered Prepare for image web"},
		"pull commits":               {inCall(step.PullImage, pull(evidence.PullUnpacking, "soci"), other(commits)), "soci has not answered Commit"},
		"pull unpacks":               {inCall(step.PullImage, pull(evidence.PullUnpacking, "soci"), other(prepares)), ""},
		"pull downloads":             {inCall(step.PullImage, pull(evidence.PullDownloading, "soci"), other(prepares)), ""},
		"pull into another":          {inCall(step.PullImage, pull(evidence.PullPreparing, "overlayfs"), other(prepares)), ""},
		"no stacks":                  {inCall(step.PullImage, pull(evidence.PullPreparing, ""), onDefault), "soci has not answered Prepare"},
		"no stacks, runtime class":   {inCall(step.PullImage, pull(evidence.PullPreparing, ""), onKata), ""},
		"stacks show no such call":   {inCall(step.PullImage, pull(evidence.PullPreparing, "soci"), other(measures)), ""},
		"behind the collector":       {inCall(step.RemoveContainer, onDefault, own(removes), other(collects)), "soci has not answered Remove, and the pod waits behind"},
		"behind another's collector": {inCall(step.RemoveContainer, onKata, own(removes), other(collects)), ""},
		"call that keeps no lock":    {inCall(step.RemoveContainer, onDefault, own(removes), other(measures)), ""},
		"removal beside a hook":      {inCall(step.PostStartHook, onDefault, own(removes), other(collects)), ""},
		"behind the database":        {inCall(step.CreateContainer, own(writes), other(commits)), "soci has not answered Commit, and the pod waits behind"},
		"database is another's":      {inCall(step.CreateContainer, own(writes), other(prepares)), ""},

		"NRI call":           {inCall(step.CreateContainer, own(adjusts)), "NRI plugin balloons has not answered CreateContainer"},
		"brief NRI call":     {inCall(step.CreateContainer, own(brief)), ""},
		"behind an NRI call": {inCall(step.StopContainer, own(stops), other(adjusts)), "balloons has not answered CreateContainer, and the pod waits behind"},
		"beside an NRI call": {inCall(step.StopContainer, other(adjusts)), ""},
		"either plugin":      {inCall(step.RunPodSandbox, own(tells)), "NRI plugin auditor or balloons has not answered RunPodSandbox"},
		"plugin's own stack": {inCall(step.RunPodSandbox, own(tells), serving), "NRI plugin auditor has not answered RunPodSandbox"},
	} {
		c.seen.Node.Plugins = []evidence.Plugin{
			{Kind: evidence.Snapshotter, Name: "nydus"}, {Kind: evidence.Snapshotter, Name: "soci", Default: true},
			{Kind: evidence.NRIPlugin, Name: "auditor", PID: 31}, {Kind: evidence.NRIPlugin, Name: "balloons", PID: 32},
		}
		cause := explainSteadily(t, c.seen)
		if blamed := slices.Contains([]Code{"snapshotter-hung", "nri-plugin-hung"}, cause.Code); blamed != (c.want != "") || !strings.Contains(cause.Summary, c.want) {
			t.Errorf("%s: got %s: %s", name, cause.Code, cause.Summary)
		}
	}
}

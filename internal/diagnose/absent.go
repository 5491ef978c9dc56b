package diagnose

import (
	"cmp"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/waitfor"
)

// absentFile matches a file that an error says is missing, or a socket on which nobody listens.
var absentFile = regexp.MustCompile(`(/[\w./-]+)"?:? (?:connect: )?(?:no such file or directory|connection refused)`)

// networkConfig is what the network's agent writes once it has set up the node.
func networkConfig(s evidence.Snapshot, state waitfor.State) waitfor.Node {
	return waitfor.Node{Name: cmp.Or(s.Node.Runtime.Layout.CNIConfig, "/etc/cni/net.d") + "/*.conf*", State: state}
}

// lacking follows a file that the step lacks to the pod that should make it: one that can write to its directory. If that
// pod is not Ready, the path goes on to what it waits for. A file that is not known to be absent leads to no other pod.
func (c Cause) lacking(s evidence.Snapshot, file waitfor.Node) Cause {
	dir := strings.TrimPrefix(path.Dir(file.Name), "/var")
	var unready, ready []string
	for _, uid := range slices.Sorted(maps.Keys(s.Node.Pods)) {
		pod := s.Node.Pods[uid].API
		writes := slices.ContainsFunc(evidence.HostPaths(pod), func(p string) bool { return strings.TrimPrefix(p, "/var") == dir })
		switch {
		// A pod that needs the pod network cannot be what that waits for.
		case !writes || strings.Count(dir, "/") < 2 || uid == s.Pod.UID || evidence.Finished(pod) || s.Node.Runtime.NetworkNotReady != "" && !pod.Spec.HostNetwork:
		case !evidence.Ready(pod):
			unready = append(unready, uid)
		case file.State == waitfor.Absent:
			ready = append(ready, uid)
		}
	}
	candidates, state := unready, waitfor.NotReady
	if len(candidates) == 0 {
		candidates, state = ready, ""
	}
	if len(candidates) == 0 || len(c.Chain) > 0 {
		return c
	}
	uid, pod := candidates[0], s.Node.Pods[candidates[0]].API
	edge := waitfor.Edge{To: waitfor.Key{Kind: waitfor.Pod, ID: uid}, Verb: waitfor.ProvidedBy, Proof: waitfor.Record}
	if len(candidates) > 1 {
		edge.Proof = waitfor.Guess
	}
	chain := onward(s, waitfor.Path{{Edge: waitfor.Edge{To: waitfor.Key{Kind: waitfor.File, ID: file.Name}}, Node: file}}, edge, waitfor.Node{})
	chain[1].Node = waitfor.Node{Name: "pod " + pod.Namespace + "/" + pod.Name, State: state, Owner: waitfor.Owner{Namespace: pod.Namespace, Pod: pod.Name, UID: uid}}
	if state != "" {
		c.Summary += "; the pod that should see to that is not Ready" + itsCondition(s, chain[2:])
	}
	return c.along(s, chain)
}

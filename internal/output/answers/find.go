package answers

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// find resolves NAMESPACE/POD, POD or a UID. A name means the newest pod that has it.
func (n Node) find(name string) (*timeline.Pod, error) {
	var found []*timeline.Pod
	for _, p := range n.known() {
		if name == p.Ref.UID || p.API != nil && name == string(p.API.UID) {
			return p, nil
		} else if name == p.Ref.Name || name == p.Ref.String() {
			found = append(found, p)
		}
	}
	// Pods that are gone count only if no other has the name.
	if live := slices.DeleteFunc(slices.Clone(found), func(p *timeline.Pod) bool { return p.State() == evidence.PodGone && !p.Finished() }); len(live) > 0 {
		found = live
	}
	if len(found) == 0 {
		return nil, &view.NoSuchPod{Name: safetext.Name(name), Near: n.near(safetext.Name(name)), Unsure: n.APIStale}
	}
	if err := checkUnambiguous(name, found, func(p *timeline.Pod) string { return p.Ref.String() }); err != nil {
		return nil, err
	}
	return slices.MaxFunc(found, func(a, b *timeline.Pod) int { return a.Born().Compare(b.Born()) }), nil
}

// known leaves out, while the API server cannot be read, the pods of which only a dead sandbox tells. Such a pod may be
// gone, or may have yet to be started again, as after a boot.
func (n Node) known() []*timeline.Pod {
	return slices.DeleteFunc(slices.Collect(n.Timeline.Pods()), func(p *timeline.Pod) bool {
		return n.APIStale && p.State() == evidence.PodGone && p.API == nil && len(p.Phases) == 0
	})
}

// checkUnambiguous returns a *view.NoSuchPod if the pods that match what was asked have different full names.
func checkUnambiguous[Pod any](asked string, pods []Pod, fullName func(Pod) string) error {
	var names []string
	for _, p := range pods {
		names = append(names, fullName(p))
	}
	slices.Sort(names)
	if names = slices.Compact(names); len(names) > 1 {
		return &view.NoSuchPod{Name: safetext.Name(asked), Ambiguous: true, Near: names[:min(len(names), 10)]}
	}
	return nil
}

// near suggests up to three pods, the closest first.
func (n Node) near(name string) []string {
	bare := name[strings.LastIndex(name, "/")+1:]
	distance := map[string]int{}
	for _, p := range n.known() {
		if resembles(bare, p.Ref.Name) {
			distance[p.Ref.String()] = levenshtein.ComputeDistance(bare, p.Ref.Name) + levenshtein.ComputeDistance(name, p.Ref.String())
		}
	}
	names := slices.SortedFunc(maps.Keys(distance), func(a, b string) int { return cmp.Or(cmp.Compare(distance[a], distance[b]), cmp.Compare(a, b)) })
	return names[:min(len(names), 3)]
}

// resembles reports whether typed is a slip of the finger away from a pod's name, is the start or a whole part of it,
// or differs only in the random suffix that a controller gives its pods.
func resembles(typed, pod string) bool {
	const randomSuffix = len("-x2k4p")
	typed = strings.ToLower(typed)
	slips, length := levenshtein.ComputeDistance(typed, pod), max(len(typed), len(pod))
	swapped := slips == 2 && slices.Equal(slices.Sorted(slices.Values([]byte(typed))), slices.Sorted(slices.Values([]byte(pod))))
	if swapped {
		slips = 1
	}
	stem := len(pod) - randomSuffix
	return slips == 0 || slips == 1 && length >= 3 || slips == 2 && length >= 8 ||
		len(typed) >= 3 && strings.HasPrefix(pod, typed) || strings.Contains("-"+pod+"-", "-"+typed+"-") ||
		len(typed) == len(pod) && stem > 0 && pod[stem] == '-' && strings.HasPrefix(typed, pod[:stem+1])
}

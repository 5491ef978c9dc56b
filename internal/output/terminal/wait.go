package terminal

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/crilens/crilens/internal/view"
)

// Beyond maxWaiting pods, those that are in one step for one cause share a line.
const maxWaiting, barCells = 6, 12

// ShowWait shows how far a wait has come.
func ShowWait(w *Watch, st view.ClusterStatus) error {
	if w.screen.Size == nil {
		return w.printChanges(goalText(st), st.Goals[0].State, flatten(st))
	}
	p := w.frame()
	p.wrap(nil, 2, styled(bold, goalText(st)))
	p.nodeCauses(st)
	for _, c := range st.Causes {
		if len(c.Pods) == 0 {
			p.cause("Cause", c.Cause, yellow)
		}
	}
	// Pods come worst first, so a group is shown by the one that has waited longest.
	var firsts []view.Pod
	sizes := map[string]int{}
	key := func(pod view.Pod) string {
		if len(st.Pods) <= maxWaiting {
			return pod.Ref.Name
		}
		return fmt.Sprint(pod.State, pod.Step, cmp.Or(pod.Cause, &view.Cause{}).Code)
	}
	for _, pod := range st.Pods {
		if sizes[key(pod.Pod)]++; sizes[key(pod.Pod)] == 1 {
			firsts = append(firsts, pod.Pod)
		}
	}
	names, room := make([]string, len(firsts)), 0
	for i, pod := range firsts {
		names[i] = styled(plain, pod.Ref.Name).text
		if more := sizes[key(pod)] - 1; more > 0 {
			names[i] += fmt.Sprintf(" +%d", more)
		}
		room = min(max(room, columns(names[i])), p.width/3)
	}
	for i, pod := range firsts {
		// Where no total is known, a block goes round.
		at := int(st.Time.Unix() % barCells)
		drawn := strings.Repeat("░", at) + "█" + strings.Repeat("░", barCells-at-1) + "     "
		if n, ok := percent(pod.Progress); ok {
			drawn = fmt.Sprintf("%s %3d%%", bar(n, barCells), n)
		}
		name := abridge(names[i], room)
		p.add(styled(plain, name), gap(room-columns(name)+1), styled(urgency(pod), drawn), gap(1), styled(plain, cmp.Or(inStep(pod, st.Time), state(pod))))
		p.wrap(line{styled(dim, "  └ ")}, 4, styled(plain, detail(pod)))
	}
	p.notes(st.Notes)
	return w.redraw(p)
}

package bench

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/integration/internal/lab"
)

const explain = "crilens explain stuck"

// commandLines are timed. With another admin socket, a command takes a snapshot.
var commandLines = []string{
	"crilens status", explain, "crilens status --admin-socket /run/none.sock", "crilens history", "crilens starts", "crilens report --file -",
	"crilens doctor || true", "kubectl crilens status", "kubectl crilens explain stuck", "kubectl crilens history", "kubectl crilens wait web-3",
}

// measureCommands times each command beside one stuck pod, on a node with a tenth of the pods and then with all. The
// pods bring the processes, the mounts and the logs.
func measureCommands(t lab.T, s settings) []target {
	const rounds, promised = 5, 300 * time.Millisecond
	n := bootNode(t, proxyMode, s.pods, "budgets: {RunPodSandbox: 5s}")
	n.InstallPlugin()
	stuck := n.Pod("stuck")
	n.HangCNI(stuck, lab.CNIHang{Lock: true})
	n.WaitPodEvent(n.Create(stuck), "StepOverBudget")
	times := map[string][2][]time.Duration{}
	for size, pods := range []int{s.pods / 10, s.pods} {
		for _, pod := range n.pods {
			n.ForceDelete(pod)
		}
		n.fill(pods)
		time.Sleep(window)
		for range rounds {
			for _, line := range commandLines {
				began, took := time.Now(), times[line]
				n.Run("sh", "-c", strings.Replace(line, "kubectl crilens", "kubectl crilens -n "+n.Namespace, 1))
				took[size] = append(took[size], time.Since(began))
				times[line] = took
			}
		}
	}
	rows := [][]string{{"command", fmt.Sprint(s.pods/10, " pods"), fmt.Sprint(s.pods, " pods")}}
	for _, line := range commandLines {
		rows = append(rows, []string{line, fmt.Sprintf("%.2fs", ratio(mean(times[line][0]), time.Second)), fmt.Sprintf("%.2fs", ratio(mean(times[line][1]), time.Second))})
	}
	printTable(rows)
	return []target{{fmt.Sprintf("explain, beside %d pods: time", s.pods), promised.String(), 1, compare(times[explain][1], slices.Repeat([]time.Duration{promised}, rounds))}}
}

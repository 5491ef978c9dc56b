package logs

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/waitfor"
)

// These bound what one inspection reads of containers' logs.
const maxContainers, maxTail = 64, 16 << 10

// A containerLog is the file in which the runtime keeps one container's output.
type containerLog struct{ container, file string }

// containerLogs has, by their IDs, the containers that may be at fault: a step's own, those of the processes that it
// waits for, and those of an agent that is not Ready. The last two runs of each count, as the latest may have only begun.
func containerLogs(view *proc.View, in evidence.Inspection) map[string]containerLog {
	logs := map[string]containerLog{}
	add := func(uid, name string) {
		pod, runs := cmp.Or(in.Node.Runtime.Pods[uid], &evidence.RuntimePod{}), 0
		for _, c := range slices.Backward(pod.Containers) {
			file := path.Join(pod.Pod.Namespace+"_"+pod.Pod.Name+"_"+uid, c.Name, fmt.Sprint(c.Attempt, ".log"))
			if c.Name == name && runs < 2 && len(logs) < maxContainers && filepath.IsLocal(file) {
				runs, logs[c.ID] = runs+1, containerLog{name, view.Path(cmp.Or(in.Node.Kubelet.PID, 1), "root"+evidence.PodLogsDir+"/"+file)}
			}
		}
	}
	waits := slices.Clone(in.Node.Host.Waits)
	for _, s := range in.Steps {
		add(s.Pod.UID, s.Container)
		waits = append(waits, s.Host.Waits...)
	}
	for _, v := range waits {
		if add(v.Node.Owner.UID, v.Node.Owner.Container); v.Key.Kind == waitfor.Pod {
			add(v.Key.ID, evidence.FirstUnready(in.Node.Pods[v.Key.ID].API))
		}
	}
	return logs
}

func readContainers(logs map[string]containerLog) map[string]evidence.Quote {
	quotes := map[string]evidence.Quote{}
	for id, log := range logs {
		// A pod with the directory mounted could leave a link to any file of the node there.
		if info, err := os.Lstat(log.file); err != nil || !info.Mode().IsRegular() {
			continue
		}
		text, _, _ := readTail(log.file, 0, maxTail) // a log that was just removed says nothing
		var lines []string
		var last time.Time
		for entry := range strings.Lines(text) {
			// An entry is the time, the stream, a tag and the text.
			if parts := strings.SplitN(entry, " ", 4); len(parts) == 4 {
				last, _ = time.Parse(time.RFC3339, parts[0])
				lines = append(lines, parts[3])
			}
		}
		if quote, ok := evidence.QuoteOutput(log.container, lines); ok {
			quote.Last = last
			quotes[id] = quote
		}
	}
	return quotes
}

package lab

import (
	"os"
	"path/filepath"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
)

// recorded has the names of the recordings that this run has saved.
var recorded sync.Map

// Record keeps a recording of a cause that the test has found to be the pod's, if CRILENS_LAB_RECORD names a directory.
// A run keeps the first of each cause from each source. WaitExplain and WaitCause record by themselves.
func (n *Node) Record(pod *corev1.Pod, code string) {
	n.t.Helper()
	n.record(pod, code, n.Source())
}

func (n *Node) record(pod *corev1.Pod, code, source string) {
	n.t.Helper()
	dir, name := os.Getenv("CRILENS_LAB_RECORD"), code+"."+source+ByRuntime("", ".crio")+".json"
	if _, done := recorded.Load(name); dir == "" || code == "" || done {
		return
	}
	var again Explanation
	file := "/run/" + n.unique("recording")
	if n.crilensJSON(&again, "explain", pod.Namespace+"/"+pod.Name, "--record", file) != nil || again.Cause.Code != code || again.Source != source {
		return // the pod has moved on
	}
	if content := n.Run("cat", file); strings.Contains(content, `"diagnosed":true`) {
		recorded.Store(name, true)
		n.check(os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644), "saving a recording")
	}
}

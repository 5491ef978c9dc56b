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

// record keeps a recording of an answer that a test has waited for, if CRILENS_LAB_RECORD names a directory. A run keeps
// the first of each cause from each source.
func (n *Node) record(pod *corev1.Pod, awaited Explanation) {
	n.t.Helper()
	dir, name := os.Getenv("CRILENS_LAB_RECORD"), awaited.Cause.Code+"."+awaited.Source+".json"
	if _, done := recorded.Load(name); dir == "" || awaited.Cause.Code == "" || done {
		return
	}
	var again Explanation
	file := "/run/" + n.unique("recording")
	if n.crilensJSON(&again, "explain", pod.Namespace+"/"+pod.Name, "--record", file) != nil || again.Cause.Code != awaited.Cause.Code {
		return // the pod has moved on
	}
	if content := n.Run("cat", file); strings.Contains(content, `"diagnosed":true`) {
		recorded.Store(name, true)
		n.check(os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644), "saving a recording")
	}
}

package lab

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// dump shows, after a failure, the test's events and the end of the logs.
func (n *Node) dump() {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	if events, err := n.Client.CoreV1().Events(n.Namespace).List(ctx, metav1.ListOptions{}); err == nil {
		fmt.Fprintf(n.t.Output(), "events:\n%s\n", tail(Events(events.Items).String(), 15))
	}
	n.dumpLogs()
}

// dumpLogs keeps to the test's own lines on a shared node. With CRILENS_LAB_LOGS set, it saves the whole logs there.
func (n *Node) dumpLogs() {
	for _, c := range []Component{Crilens, Runtime, Kubelet} {
		var lines strings.Builder
		for line := range strings.Lines(n.Log(c)) {
			if !n.shared || strings.Contains(line, n.Namespace) {
				lines.WriteString(line)
			}
		}
		if lines.Len() > 0 {
			fmt.Fprintf(n.t.Output(), "%s:\n%s\n", c, tail(lines.String(), 6))
		}
	}
	if dir := os.Getenv("CRILENS_LAB_LOGS"); dir != "" {
		if n.inGuest {
			n.ControlPlane().WriteFile(logDir+"/journal.log", n.Try("journalctl", "--no-pager", "--merge").Stdout)
		}
		dir = filepath.Join(dir, fmt.Sprintf("%s-%d", n.t.Name(), time.Now().UnixMilli()))
		if err := os.CopyFS(dir, os.DirFS(n.Machine.Path(logDir))); err != nil {
			n.t.Logf("saving the logs: %v", err)
			return
		}
		n.t.Logf("the whole logs are in %s", dir)
	}
}

// tail returns the last lines of a text, each cut to a readable length.
func tail(text string, count int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	lines = lines[max(0, len(lines)-count):]
	for i, line := range lines {
		if len(line) > 400 {
			// A wrapped error has its cause at the end.
			lines[i] = strings.ToValidUTF8(line[:200]+" … "+line[len(line)-200:], "")
		}
	}
	return strings.Join(lines, "\n")
}

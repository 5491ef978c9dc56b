package diagnose

import (
	"fmt"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

var pullStalled = Kind{Code: "pull-stalled", Traits: Stalled, Prove: provePullStalled}

// provePullStalled explains a pull that waits for no other and gets nowhere.
func provePullStalled(seen evidence.Snapshot) (Cause, bool) {
	p := seen.Pull
	// The operator may hold a pull to be stalled sooner, and have it cut.
	if !stalled(p) && (seen.PullStall == 0 || StalledFor(p) < seen.PullStall) {
		return Cause{}, false
	}
	idle := safetext.Duration(p.Idle)
	summary := fmt.Sprintf("the pull of %s has had no manifest from the registry for %s", imageTitle(p), idle)
	if _, total := p.Bytes(); total > 0 {
		summary = fmt.Sprintf("the download of %s has stood at %s for %s", imageTitle(p), downloaded(p), idle)
	}
	c := pullCause(p, summary, "check the registry, and any mirror or proxy between it and the node")
	if !awaitsRegistry(p) {
		c.Summary = fmt.Sprintf("the pull of %s has stood still inside the runtime for %s, with no download open", imageTitle(p), idle)
		c.Advice = "ask the node's operator to check the runtime's snapshotter and its disk"
	}
	c.OperatorAdvice = strings.TrimPrefix(c.Advice, "ask the node's operator to ") + "; restarting the runtime ends the pull"
	if StalledFor(p) > 0 && !p.Sandbox {
		c.OperatorAdvice += ", and with enforce.pullStall the proxy cuts such a pull by itself"
	}
	c.OperatorAdvice, c.Command = c.OperatorAdvice+"; first see whom the runtime is connected to", "ss --tcp --numeric --processes"
	if pid := seen.Node.Host.Runtime.PID; pid != 0 {
		c.Command = connections(pid)
	}
	c.Culprit = p.ID
	return c, true
}

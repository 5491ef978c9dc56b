package diagnose

import (
	"fmt"

	"github.com/crilens/crilens/internal/safetext"
)

// stalledPull explains a pull that is free to download and receives nothing.
func stalledPull(seen Snapshot) (Cause, bool) {
	p := seen.Pull
	if !p.stalled() {
		return Cause{}, false
	}
	idle := safetext.Duration(p.Idle)
	summary := fmt.Sprintf("the pull of %s has had no manifest from the registry for %s", p.title(), idle)
	if _, total := p.Bytes(); total > 0 {
		summary = fmt.Sprintf("the download of %s has stood at %s for %s", p.title(), p.amount(), idle)
	}
	c := p.cause(PullStalled, summary, "check the registry, and any mirror or proxy between it and the node")
	c.OperatorAdvice = c.Advice + "; restarting the runtime ends the pull"
	if p.StalledFor() > 0 && !p.Sandbox {
		c.OperatorAdvice += ", and with enforce.pullStall the proxy cuts such a pull by itself"
	}
	c.Culprit = p.ID
	return c, true
}

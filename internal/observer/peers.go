package observer

import (
	"time"

	"github.com/crilens/crilens/internal/step"
	"github.com/crilens/crilens/internal/timeline"
)

const (
	// A call keeps pace if, within peerWindow, enoughPeers have succeeded at two thirds of its age or more.
	peerWindow  = 3 * time.Second
	enoughPeers = 5
	keptPeers   = 64
)

// peers has the latest calls that succeeded. They tell a node that is slow for all, on which a look would only take
// processor time from the pods, from a call that is being left behind.
type peers []success

type success struct {
	at   time.Time
	took time.Duration
}

// pacedByNode leaves out the calls whose time goes by the workload: pulls, hooks and grace periods.
func pacedByNode(name step.Name) bool {
	return name == step.RunPodSandbox || name == step.CreateContainer || name == step.StartContainer || name == step.StopPodSandbox
}

func (p *peers) note(s *timeline.Step) {
	if took := s.End.Sub(s.Start); s.Outcome == step.OK && pacedByNode(s.Name) && took >= lookGap {
		*p = append((*p)[max(len(*p)-keptPeers+1, 0):], success{s.End, took})
	}
}

func (p *peers) keepsPace(c *timeline.Clock, now time.Time) bool {
	if !pacedByNode(c.Step) || c.Failed != nil {
		return false
	}
	alike := 0
	for _, peer := range *p {
		if now.Sub(peer.at) < peerWindow && peer.took*3/2 >= now.Sub(c.Since) {
			alike++
		}
	}
	return alike >= enoughPeers
}

package diagnose

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/step"
)

// deafToSigterm explains a stop that is going to take its whole grace period, because the signal does nothing.
func deafToSigterm(s Snapshot) (Cause, bool) {
	if !s.inGracePeriod() {
		return Cause{}, false
	}
	for _, p := range s.Host.Processes {
		name := s.containerName(p.ContainerID)
		if !p.Head || !p.Main || !p.DeafToTerm || p.Dying > 0 || name == "" || !s.concerns(p.ContainerID) || !s.gotSigterm(name) {
			continue
		}
		return Cause{
			Code:     SigtermIgnored,
			Summary:  fmt.Sprintf("%s in container %s does not handle SIGTERM, and will be killed when the grace period ends", p.Name, name),
			Advice:   "handle SIGTERM in the program, start it with exec from a shell script, or run it under an init such as tini",
			Evidence: []Fact{{Text: fmt.Sprintf("the signal masks of %s show that SIGTERM is discarded", p.ref()), PID: p.PID}},
			Step:     step.StopContainer,
		}, true
	}
	return Cause{}, false
}

func (s Snapshot) inGracePeriod() bool {
	if s.Node.Proxied {
		return s.Step == step.StopContainer && !s.Call.IsZero() && s.Node.Now.Sub(s.Call) < s.Granted
	}
	// The deletion timestamp is the end of the grace period.
	return s.API != nil && s.API.DeletionTimestamp != nil && s.Node.Now.Before(s.API.DeletionTimestamp.Time)
}

// gotSigterm rules out a container with another stop signal and, with no call to go by, one that may not have been
// signalled yet: a sidecar, or one with a preStop hook.
func (s Snapshot) gotSigterm(name string) bool {
	if s.API == nil {
		return true
	}
	named := func(c corev1.Container) bool { return c.Name == name }
	all := slices.Concat(s.API.Spec.Containers, s.API.Spec.InitContainers)
	i := slices.IndexFunc(all, named)
	if i < 0 {
		return true
	}
	var life corev1.Lifecycle
	if all[i].Lifecycle != nil {
		life = *all[i].Lifecycle
	}
	if life.StopSignal != nil && *life.StopSignal != corev1.SIGTERM {
		return false
	}
	return s.Node.Proxied || life.PreStop == nil && all[i].RestartPolicy == nil
}

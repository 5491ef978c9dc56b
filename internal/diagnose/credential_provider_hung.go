package diagnose

import (
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

var credentialProviderHung = Kind{Code: "credential-provider-hung", Prove: proveCredentialProviderHung}

// proveCredentialProviderHung explains a pod whose pull has not begun, as the kubelet waits for a login. It goes on to
// explain the failure of the pull that the kubelet then makes without one.
func proveCredentialProviderHung(s evidence.Snapshot) (Cause, bool) {
	if !s.Call.IsZero() || s.Step != step.KubeletWait && s.Step != step.PullImage {
		return Cause{}, false
	}
	if cause, ok := awaitedProvider(s); ok {
		return cause, true
	}
	for _, use := range s.Providers {
		if pulledWithoutLogin(s, use) && !awaitsPull(s) {
			return providerKilled(s, use), true
		}
	}
	return Cause{}, false
}

// awaitedProvider goes by the pod's worker where that is seen, and otherwise by a provider that runs for its image.
func awaitedProvider(s evidence.Snapshot) (Cause, bool) {
	var waiter *evidence.Goroutine
	worker, _ := podWorker(s)
	if worker.In("/credentialprovider/plugin.") {
		waiter = &worker
	} else if len(s.Work) > 0 || !mayAwaitLogin(s) {
		return Cause{}, false
	}
	for _, use := range s.Providers {
		for _, p := range s.Node.Plugins {
			if p.Kind == evidence.CredentialProvider && p.Name == use.Provider && len(p.Processes) > 0 && standsStill(s, p.Processes) {
				return providerRunning(s, p, waiter, use), true
			}
		}
	}
	// No process is found for a provider that has executed another program, or has left a child holding its output.
	if waiter != nil && waiter.Still >= hangsAfter && len(s.Providers) == 1 {
		use := s.Providers[0]
		return providerRunning(s, evidence.Plugin{Kind: evidence.CredentialProvider, Name: use.Provider}, waiter, use), true
	}
	return Cause{}, false
}

// mayAwaitLogin reports whether the pod shows no other reason to be without a pull.
func mayAwaitLogin(s evidence.Snapshot) bool {
	return (s.Pull.Phase == "" || s.Pull.Phase == evidence.PullUnseen) && s.InRuntime().Alive() &&
		slices.Contains([]string{"", "ContainerCreating", "PodInitializing", "ErrImagePull", "ImagePullBackOff"}, s.WaitingReason())
}

// pulledWithoutLogin reports whether the pod's last pull failed just after a run of the provider was killed.
func pulledWithoutLogin(s evidence.Snapshot, use evidence.ProviderUse) bool {
	const slack, pullFailsWithin = time.Second, 20 * time.Second
	f := s.Failure
	return !s.Deleting && f.Step == step.PullImage && f.Outcome == step.Error && slices.ContainsFunc(use.Killed, func(killed time.Time) bool {
		return f.At.Sub(killed) > -slack && f.At.Sub(killed) < pullFailsWithin
	})
}

func providerRunning(s evidence.Snapshot, plugin evidence.Plugin, waiter *evidence.Goroutine, use evidence.ProviderUse) Cause {
	cause := hungPlugin(s, plugin, waiter, "the kubelet's request", "image "+safetext.Name(use.Image))
	cause.WaitsFor = "a credential provider"
	cause.OperatorAdvice = providerAdvice(plugin, cause.OperatorAdvice)
	if pulledWithoutLogin(s, use) {
		cause.Evidence = append(cause.Evidence, killedFact(s, use))
	} else {
		cause.Traits = Hang
	}
	return cause
}

func providerKilled(s evidence.Snapshot, use evidence.ProviderUse) Cause {
	plugin := evidence.Plugin{Kind: evidence.CredentialProvider, Name: use.Provider}
	cause := aboutPlugin(s, plugin)
	cause.Summary = fmt.Sprintf("%s did not answer within %s, and the pull of image %s failed without its login; the kubelet will ask it again",
		pluginTitle(plugin), safetext.Duration(evidence.ProviderLimit), safetext.Name(use.Image))
	cause.OperatorAdvice = providerAdvice(plugin, "")
	cause.Evidence = []Fact{killedFact(s, use), failureFact(s)}
	return cause
}

// providerAdvice replaces the advice to read a plugin's log: a provider has none but the kubelet's.
func providerAdvice(plugin evidence.Plugin, halted string) string {
	const log = "the kubelet's log has its errors"
	lead := "check that the node reaches the provider's identity service"
	if len(plugin.Processes) == 0 {
		return lead + "; " + log
	}
	c := chainOf(plugin.Processes)
	if slices.ContainsFunc(c, evidence.Process.Halted) {
		return halted
	}
	if c.last().Wait.Kind != 0 {
		lead, _ = c.advice(true)
	}
	return lead + "; " + log + ". To see its processes"
}

func killedFact(s evidence.Snapshot, use evidence.ProviderUse) Fact {
	return Fact{Text: fmt.Sprintf("a run of the provider reached the kubelet's time limit %s ago", safetext.Duration(s.Node.Now.Sub(use.Killed[len(use.Killed)-1])))}
}

package diagnose

import (
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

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
			plugin := evidence.Plugin{Kind: evidence.CredentialProvider, Name: use.Provider}
			cause := aboutPlugin(s, plugin)
			cause.Summary = fmt.Sprintf("%s did not answer within %s, and the pull of image %s failed without its login; the kubelet will ask it again",
				pluginTitle(plugin), safetext.Duration(evidence.ProviderLimit), safetext.Name(use.Image))
			cause.adviseOperator(s, "check that the node reaches the provider's identity service", evidence.KubeletLog)
			cause.Evidence = []Fact{failureFact(s)}
			return cause, true
		}
	}
	return Cause{}, false
}

// awaitedProvider goes by the pod's worker where that is seen, and otherwise by a provider that runs for its image. No
// process is found for one that has executed another program, or has left a child holding its output.
func awaitedProvider(s evidence.Snapshot) (Cause, bool) {
	call, seen := findCall(s, evidence.CredentialProvider, kubeletTrails(s))
	if !seen && (len(s.Work) > 0 || !mayAwaitLogin(s)) {
		return Cause{}, false
	}
	for _, use := range s.Providers {
		plugin, _ := s.Node.Plugin(evidence.CredentialProvider, use.Provider)
		if runs := plugin.Process.PID != 0 && standsStill(s, plugin.Process); !runs && (!seen || len(s.Providers) > 1) {
			continue
		}
		cause := pluginCall{plugin: plugin, trail: call.trail, method: "the kubelet's request", about: "image " + safetext.Name(use.Image)}.cause(s)
		if cause.WaitsFor = "a credential provider"; !pulledWithoutLogin(s, use) {
			cause.Traits = Hang
		}
		return cause, true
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

package diagnose

import (
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var finalizer = Kind{Code: "finalizer", Traits: Workload, Prove: proveFinalizer}

// proveFinalizer explains a deleted pod that the kubelet is through with.
func proveFinalizer(s evidence.Snapshot) (Cause, bool) {
	if s.Step != step.KubeletWait || s.API == nil || s.Node.APIStale || !evidence.HeldByFinalizer(s.API) || s.InRuntime().Alive() ||
		slices.ContainsFunc(s.Volumes.Unreleased, func(v evidence.Volume) bool { return v.State == evidence.VolumeMounted }) {
		return Cause{}, false
	}
	held := listOf("finalizer", s.API.Finalizers)
	return Cause{
		Summary:  fmt.Sprintf("nothing of the pod is left on the node; it is held by %s", held),
		WaitsFor: "a finalizer",
		Advice:   "check the finalizer's controller, and remove the finalizer if that is gone for good; to see it",
		Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.metadata.finalizers}"),
		Evidence: []Fact{
			{Text: "the runtime has no running sandbox or container of the pod"},
			{Text: "the API has the pod with its grace period over, and with " + held},
		},
	}, true
}

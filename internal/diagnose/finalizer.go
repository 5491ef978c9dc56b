package diagnose

import (
	"fmt"

	"github.com/crilens/crilens/internal/step"
)

// finalizer explains a deleted pod that the kubelet is through with.
func finalizer(s Snapshot) (Cause, bool) {
	if s.Step != step.KubeletWait || s.API == nil || s.Node.APIStale || !HeldByFinalizer(s.API) || s.InRuntime().alive() {
		return Cause{}, false
	}
	held := listOf("finalizer", s.API.Finalizers)
	return Cause{
		Code:    Finalizer,
		Summary: fmt.Sprintf("nothing of the pod is left on the node; it is held by %s", held),
		Advice:  "check the controller that owns the finalizer; if that is gone for good, remove it from metadata.finalizers",
		Evidence: []Fact{
			{Text: "the runtime has no running sandbox or container of the pod"},
			{Text: "the API has the pod with its grace period over, and with " + held},
		},
	}, true
}

package diagnose

import (
	"regexp"
	"strings"

	"github.com/crilens/crilens/internal/safetext"
	"github.com/crilens/crilens/internal/step"
)

// criO is the name that CRI-O gives in its Version reply.
const criO = "cri-o"

var stageInError = regexp.MustCompile(`Currently at stage ([a-zA-Z ]{1,60})`)

// criOStage takes CRI-O's word for it: when it refuses a retry, it says how far the first attempt has come.
func criOStage(s Snapshot) (Cause, bool) {
	if s.Node.Runtime.Name != criO || s.Step != step.RunPodSandbox && s.Step != step.CreateContainer {
		return Cause{}, false
	}
	failure := safetext.Message(s.LastError)
	match := stageInError.FindStringSubmatch(failure)
	if match == nil {
		return Cause{}, false
	}
	stage := strings.TrimSpace(match[1])
	cause := Cause{
		Code:           RetryLoop,
		Summary:        "CRI-O refuses retries while the first attempt is at the stage of " + stage,
		Advice:         "wait for the first attempt to end, or ask the node's operator to look at CRI-O",
		OperatorAdvice: "read CRI-O's log for this pod, and have it dump its goroutines with SIGUSR1",
		Evidence:       []Fact{{Text: "CRI-O answered a retry with: " + failure}},
	}
	switch {
	case strings.HasSuffix(stage, "network creation"):
		cause.Code, cause.Culprit = CNIHung, "cni:"
		cause.Summary = "CRI-O says that it is still waiting for the pod's network"
	case strings.HasSuffix(stage, "runtime creation"):
		cause.Code, cause.Culprit = OCIRuntimeHung, "oci:"
		cause.Summary = "CRI-O says that it is still waiting for the OCI runtime"
	}
	return cause, true
}

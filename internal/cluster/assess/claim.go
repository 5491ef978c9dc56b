package assess

import (
	"cmp"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/internal/waitfor"
)

var (
	missingClass = regexp.MustCompile(`storageclass\S* "[\w.-]+" not found`)
	provisioner  = regexp.MustCompile(`external provisioner ['"]([\w./-]+)['"]`)
)

// unboundClaim gives a pod that has not started the cause of its first claim that holds it up, and reports whether one does.
func (o Objects) unboundClaim(pod *corev1.Pod, v *view.Pod) bool {
	for i := range pod.Spec.Volumes {
		volume, _ := evidence.VolumeOf(pod, &pod.Spec.Volumes[i])
		if volume.Kind != evidence.ClaimVolume || pod.Status.Phase != corev1.PodPending || len(pod.Spec.SchedulingGates) > 0 || o.Claims.All() == nil {
			continue
		}
		c := &view.Cause{Code: "claim-unbound", WaitsFor: "a claim", Failing: !o.overdue(pod)}
		problem, advice := o.claimProblem(pod, volume.Source, c)
		if problem == "" {
			continue
		}
		c.Summary = safetext.Message("claim " + volume.Source + " " + problem)
		c.Chain = []view.Hop{hop("", waitfor.Pod, "pod "+v.Ref.String(), ""), hop(waitfor.WaitsFor, waitfor.Claim, "claim "+volume.Source, "")}
		advise(c, advice+"; to see the claims", "-n", pod.Namespace, "get", "persistentvolumeclaims")
		v.Cause, v.Since, v.OverBudget = c, waitingSince(pod), !c.Failing
		return true
	}
	return false
}

// claimProblem goes by what the volume controller or the provisioner has said of the claim, and quotes that in the cause.
func (o Objects) claimProblem(pod *corev1.Pod, name string, c *view.Cause) (problem, advice string) {
	at := slices.IndexFunc(o.Claims.All(), func(c *corev1.PersistentVolumeClaim) bool { return c.Name == name && c.Namespace == pod.Namespace })
	if c.Lasting = at < 0; c.Lasting {
		return "does not exist", "create the claim, or correct claimName in the pod's template"
	}
	claim := o.Claims.All()[at]
	class := *cmp.Or(claim.Spec.StorageClassName, new(""))
	switch {
	case claim.DeletionTimestamp != nil && pod.Spec.NodeName == "":
		return "is being deleted", "let the pods that still use the claim end, then create it anew"
	case claim.Status.Phase == corev1.ClaimBound:
		return "", ""
	case claim.Status.Phase == corev1.ClaimLost:
		return "has lost its PersistentVolume " + claim.Spec.VolumeName, "bring that volume back, or make the claim anew"
	case claim.Spec.VolumeName != "":
		return "is not bound to PersistentVolume " + claim.Spec.VolumeName + ", which it names", "check that the volume exists, is free, and has the claim's class, size and modes"
	}
	own := func(e *corev1.Event) bool { return e.InvolvedObject.UID == claim.UID }
	e := cmp.Or(latest(o.ClaimEvents.All(), func(e *corev1.Event) bool { return own(e) && e.Type == corev1.EventTypeWarning }), latest(o.ClaimEvents.All(), own), &corev1.Event{})
	if e.Reason != "" && o.Logs {
		c.Quotes = []view.Quote{o.said(quoteEvent(pod, e).Quote)}
	}
	switch m := provisioner.FindStringSubmatch(e.Message); {
	case missingClass.MatchString(e.Message):
		c.Lasting = true
		return "is not bound: StorageClass " + class + " does not exist", "create that class, or make the claim anew with one that exists"
	case class == "":
		return "is not bound: it has no StorageClass, and no free PersistentVolume fits it", "give the cluster a default StorageClass, or create a volume that fits"
	case e.Type == corev1.EventTypeWarning:
		return "is not bound: the provisioner of StorageClass " + class + " fails: " + quoteEvent(pod, e).Text, "mend what the provisioner reports"
	case m != nil && o.Now.Sub(waitingSince(pod)) > diagnose.ProvenWithin:
		return "is not bound: provisioner " + m[1] + " of StorageClass " + class + " has made no volume yet", "check that this provisioner runs"
	case e.Reason == "WaitForFirstConsumer" && pod.Spec.NodeName != "":
		return "is not bound: StorageClass " + class + " waits for the scheduler, which the pod's nodeName bypasses", "use a nodeSelector in place of nodeName"
	}
	return "", "" // it may be waiting for the pod to get a node
}

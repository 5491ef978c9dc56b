package kube

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

const (
	// PodStuck is on a pod while one of its steps is past its budget. It is never False.
	PodStuck corev1.PodConditionType = "PodStuck"
	// RuntimeStalled is on each node that crilens watches, and True while no pod can start there.
	RuntimeStalled corev1.NodeConditionType = "RuntimeStalled"
)

var acronyms = []string{"cni", "cpu", "csi", "nri", "oci"}

// ConditionReason writes the code of a cause in the CamelCase of Kubernetes reasons: cni-hung is CNIHung.
func ConditionReason(code string) string {
	var reason strings.Builder
	for word := range strings.FieldsFuncSeq(code, func(r rune) bool { return r == '-' }) {
		capitals := 1
		if slices.Contains(acronyms, word) {
			capitals = len(word)
		}
		reason.WriteString(strings.ToUpper(word[:capitals]) + word[capitals:])
	}
	return reason.String()
}

var reasonWord = regexp.MustCompile(strings.ToUpper(strings.Join(acronyms, "|")) + "|[A-Z][a-z0-9]*")

// CauseCode is the inverse of ConditionReason.
func CauseCode(reason string) string {
	return strings.ToLower(strings.Join(reasonWord.FindAllString(reason, -1), "-"))
}

// PodStuckOf returns the pod's PodStuck condition, which is zero if it has none.
func PodStuckOf(pod *corev1.Pod) corev1.PodCondition { return evidence.Condition(pod, PodStuck) }

// GatedOnPodStuck reports whether that condition would decide if the pod is Ready. Such a pod never gets it.
func GatedOnPodStuck(pod *corev1.Pod) bool {
	return slices.Contains(pod.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: PodStuck})
}

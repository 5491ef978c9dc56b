package kube

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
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
func PodStuckOf(pod *corev1.Pod) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == PodStuck {
			return c
		}
	}
	return corev1.PodCondition{}
}

package kube

import (
	"encoding/json"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestTrimKeepsNoSecret(t *testing.T) {
	const secret = "s3cret"
	exec := &corev1.ExecAction{Command: []string{"/bin/migrate --password " + secret, secret}}
	get := &corev1.HTTPGetAction{Host: secret, Path: "/" + secret, HTTPHeaders: []corev1.HTTPHeader{{Value: secret}}}
	probe := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: exec}}
	containers := []corev1.Container{{
		Name: "app", Image: "robot:" + secret + "@reg.example.com/shop:1", Command: []string{secret}, Args: []string{secret}, Env: []corev1.EnvVar{{Value: secret}},
		StartupProbe: probe, LivenessProbe: probe, ReadinessProbe: &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: get}},
		Lifecycle: &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: exec}, PreStop: &corev1.LifecycleHandler{HTTPGet: get}},
	}}
	statuses := []corev1.ContainerStatus{{
		State:                corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: secret}},
		LastTerminationState: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Message: secret}},
	}, {
		State:                corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: "StartError", Message: secret + ": OOM-killed"}},
		LastTerminationState: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: "StartError", Message: "OCI runtime create failed: exec: " + secret + ": permission denied"}},
	}}
	trimmed, err := json.Marshal(Trim(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{corev1.LastAppliedConfigAnnotation: secret}},
		Spec: corev1.PodSpec{InitContainers: containers, Containers: containers, Volumes: []corev1.Volume{
			{VolumeSource: corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: containers[0].Image}}},
			{VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{VolumeAttributes: map[string]string{"key": secret}}}},
			{VolumeSource: corev1.VolumeSource{FlexVolume: &corev1.FlexVolumeSource{Options: map[string]string{"key": secret}}}},
			{VolumeSource: corev1.VolumeSource{GitRepo: &corev1.GitRepoVolumeSource{Repository: secret}}},
		}},
		Status: corev1.PodStatus{Message: secret, InitContainerStatuses: statuses, ContainerStatuses: statuses},
	}))
	if err != nil {
		t.Fatal(err)
	}
	if text := string(trimmed); strings.Contains(text, secret) || !strings.Contains(text, `"migrate"`) || !strings.Contains(text, "CrashLoopBackOff") {
		t.Errorf("what is kept: %s", text)
	}
}

func TestTrimKeepsOnlyRecognisedMessages(t *testing.T) {
	for message, want := range map[string]string{
		`secret "db" not found`:                  `secret "db" not found`,
		`configmap "app.conf" not found`:         `configmap "app.conf" not found`,
		`couldn't find key PW in Secret shop/db`: `couldn't find key PW in Secret shop/db`,
		`container has runAsNonRoot and image has non-numeric user (s3cret), cannot verify`: `container has runAsNonRoot and image has non-numeric user`,
		`missing value for s3cret`:                       "",
		`bad variable s3cret: secret "s3cret" not found`: "",
		`secret "s3cret=x" not found`:                    "",
	} {
		state := trimState(corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CreateContainerConfigError", Message: message}})
		if got := state.Waiting.Message; got != want {
			t.Errorf("%q became %q, want %q", message, got, want)
		}
	}
}

func TestTrimKeepsTheConditionsThatAreRead(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{ReadinessGates: []corev1.PodReadinessGate{{ConditionType: "example.com/gate"}}}}
	for _, kind := range []corev1.PodConditionType{"example.com/other", "example.com/gate", corev1.PodReady, corev1.ContainersReady, corev1.PodScheduled} {
		pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: kind, Message: "s3cret"})
	}
	if got := Trim(pod).Status.Conditions; len(got) != 4 || got[0].Message != "" {
		t.Errorf("what is kept: %+v", got)
	}
}

package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// The pods stale and dead have no call in flight, and no warning from the kubelet.
func TestDeadSandboxAndStaleStatus(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]lab.Options{
		"proxy":    {Config: lab.ShortBudgets},
		"snapshot": {WithoutCrilens: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, proxied := lab.Start(t, options), !options.WithoutCrilens
			stale := n.RunPod("stale", lab.InitContainer("migrate", "true"))
			n.Stop(lab.Kubelet)
			dead := n.Create(n.Pod("dead", lab.RestartPolicy(corev1.RestartPolicyNever)))
			cri := n.CRI
			if proxied {
				cri = n.DialCRI(lab.ProxySocket)
			}
			killSandboxMidStart(t, cri, dead)
			reserved := n.Create(n.Pod("reserved"))
			holder := reserveSandboxName(t, n, reserved)
			n.Start(lab.Kubelet)
			n.WaitPod(dead, "known to the kubelet", func(pod *corev1.Pod) bool { return pod.Status.StartTime != nil })
			mend := showAsInitializing(t, n, stale)

			got := n.WaitCause(dead, "sandbox-not-retried")
			if !strings.Contains(got.Cause.Summary, "restartPolicy is Never") || strings.Contains(got.Cause.Summary, "last error") != proxied {
				t.Errorf("the dead sandbox: %+v", got.Cause)
			}
			says := []string{"the API says that the pod is still in Init", "container app is running", "init container migrate is gone"}
			if proxied {
				says[2] = "init container migrate vanished from the runtime without the kubelet removing it"
			}
			ownWait{stale, "KubeletWait", "", "status-mismatch", says}.waitExplained(n)
			if proxied {
				n.WaitPodEvent(dead, "StepOverBudget", "sandbox-not-retried", "last error", "Try: delete the pod")
				n.WaitPodEvent(stale, "StatusMismatch", says...)
			}
			freeReservedName(t, n, reserved, holder)

			mend()
			follow(t, n, dead, "kubectl")
			n.WaitGone(dead)
			n.WaitExplain(stale, "a pod at rest", func(e lab.Explanation) bool { return e.State == "running" && e.Cause.Code == "" })
		})
	}
}

// killSandboxMidStart acts as a kubelet whose pod loses its sandbox between the creation and the start of a container.
func killSandboxMidStart(t *testing.T, cri lab.CRI, pod *corev1.Pod) {
	t.Helper()
	labels := map[string]string{
		"io.kubernetes.pod.namespace": pod.Namespace, "io.kubernetes.pod.name": pod.Name, "io.kubernetes.pod.uid": string(pod.UID),
	}
	config := &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Namespace: pod.Namespace, Name: pod.Name, Uid: string(pod.UID)},
		Labels:   labels, Linux: &runtimeapi.LinuxPodSandboxConfig{},
	}
	sandbox, err := cri.RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{Config: config})
	if err != nil {
		t.Fatal(err)
	}
	create := func(name string) error {
		labels["io.kubernetes.container.name"] = name
		_, err := cri.CreateContainer(t.Context(), &runtimeapi.CreateContainerRequest{
			PodSandboxId: sandbox.PodSandboxId, SandboxConfig: config,
			Config: &runtimeapi.ContainerConfig{
				Metadata: &runtimeapi.ContainerMetadata{Name: name}, Image: &runtimeapi.ImageSpec{Image: lab.BusyboxImage}, Labels: labels,
			},
		})
		return err
	}
	if err := create(lab.App); err != nil {
		t.Fatal(err)
	}
	if _, err := cri.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.PodSandboxId}); err != nil {
		t.Fatal(err)
	}
	if create(lab.App) == nil {
		t.Fatal("a container was made in a dead sandbox")
	}
}

// showAsInitializing removes a running pod's init container, and puts its status back to Init. A current kubelet would
// mend that, so its updates are refused until mend is called.
func showAsInitializing(t *testing.T, n *lab.Node, pod *corev1.Pod) (mend func()) {
	t.Helper()
	ctx, admission, pods := t.Context(), n.Client.AdmissionregistrationV1(), n.Client.CoreV1().Pods(pod.Namespace)
	meta := metav1.ObjectMeta{Name: pod.Namespace}
	_, policyErr := admission.ValidatingAdmissionPolicies().Create(ctx, &admissionv1.ValidatingAdmissionPolicy{
		ObjectMeta: meta,
		Spec: admissionv1.ValidatingAdmissionPolicySpec{
			MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{{
				ResourceNames: []string{pod.Name},
				RuleWithOperations: admissionv1.RuleWithOperations{
					Operations: []admissionv1.OperationType{admissionv1.Update},
					Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods/status"}},
				},
			}}},
			Validations: []admissionv1.Validation{{Expression: `!request.userInfo.username.startsWith("system:node:") && !request.dryRun`}},
		},
	}, metav1.CreateOptions{})
	_, bindingErr := admission.ValidatingAdmissionPolicyBindings().Create(ctx, &admissionv1.ValidatingAdmissionPolicyBinding{
		ObjectMeta: meta,
		Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
			PolicyName: meta.Name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
		},
	}, metav1.CreateOptions{})
	if err := errors.Join(policyErr, bindingErr); err != nil {
		t.Fatal(err)
	}
	n.Eventually("the policy is in force", func() error {
		_, err := pods.UpdateStatus(ctx, n.Get(pod), metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
		if err == nil || !strings.Contains(err.Error(), "ValidatingAdmissionPolicy") {
			return fmt.Errorf("a dry run gave %v", err)
		}
		return nil
	})

	good := n.Get(pod).Status
	n.Explain(pod) // crilens sees the init container there, with the new kubelet connected
	id := strings.TrimPrefix(good.InitContainerStatuses[0].ContainerID, "containerd://")
	if _, err := n.CRI.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id}); err != nil {
		t.Fatal(err)
	}
	setStatus := func(status corev1.PodStatus) {
		n.Eventually("the status is set", func() error {
			current := n.Get(pod)
			current.Status = status
			_, err := pods.UpdateStatus(ctx, current, metav1.UpdateOptions{})
			return err
		})
	}
	bad := *good.DeepCopy()
	bad.Phase = corev1.PodPending
	for _, s := range []*corev1.ContainerStatus{&bad.InitContainerStatuses[0], &bad.ContainerStatuses[0]} {
		s.State, s.Ready, s.ContainerID = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "PodInitializing"}}, false, ""
	}
	setStatus(bad)
	return func() {
		if err := admission.ValidatingAdmissionPolicyBindings().Delete(ctx, meta.Name, metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		setStatus(good)
	}
}

func TestWhatTheKubeletReportsIsRepeatedWithoutAnEvent(t *testing.T) {
	t.Parallel()
	// Without a network no other pod could start, so the node is the test's own.
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets})
	missingKey := func(pod *corev1.Pod) {
		pod.Spec.Containers[0].EnvFrom = []corev1.EnvFromSource{{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: "absent"}}}}
	}
	pods := map[string]*corev1.Pod{
		"pull-failed":            n.Create(n.Pod("typo", lab.Image(registry.Host+"/absent:v1"))),
		"container-config-error": n.Create(n.Pod("unconfigured", missingKey)),
		"crash-loop":             n.Create(n.Pod("crashing", lab.Script("exit 3"))),
	}
	for code, pod := range pods {
		n.WaitCause(pod, code)
	}
	offline := n.BreakNetwork()
	pods["network-not-ready"] = n.Create(n.Pod("offline"))
	n.WaitCause(pods["network-not-ready"], "network-not-ready")

	n.Throughout(2*lab.ShortBudget+2*time.Second, "crilens adds no event to the kubelet's", func() error {
		for _, pod := range pods {
			// A loaded machine may well take the short budget over a call. That is not what is tested here.
			if events := n.PodEvents(pod).FromCrilens(); len(events) > len(events.Mentioning("RunPodSandbox"))+len(events.Mentioning("Container for")) {
				return errors.New(events.String())
			}
		}
		return nil
	})
	offline.Lift()
	n.WaitRunning(pods["network-not-ready"])
}

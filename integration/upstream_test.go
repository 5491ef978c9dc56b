package integration

import (
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

// These features are on by default from Kubernetes 1.35, and behind gates in the lab's.
func TestNewerKubeletsRestartRulesAndPulls(t *testing.T) {
	t.Parallel()
	for _, mode := range []config.Mode{config.Proxy, config.Observe} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			n := lab.Start(t, lab.Options{
				Mode: mode, Config: lab.ShortBudgets, APIServer: "--feature-gates=ContainerRestartRules=true",
				Kubelet: "featureGates: {ContainerRestartRules: true, KubeletEnsureSecretPulledImages: true}",
			})
			own := func(policy corev1.ContainerRestartPolicy, restartOn ...int32) lab.PodOption {
				return func(pod *corev1.Pod) {
					c := &pod.Spec.Containers[0]
					if c.RestartPolicy = &policy; restartOn != nil {
						c.RestartPolicyRules = []corev1.ContainerRestartRule{{
							Action: corev1.ContainerRestartRuleActionRestart, ExitCodes: &corev1.ContainerRestartRuleOnExitCodes{Operator: "In", Values: restartOn},
						}}
					}
				}
			}
			never := lab.RestartPolicy(corev1.RestartPolicyNever)
			causes := map[*corev1.Pod]string{
				n.Create(n.Pod("once", lab.Script("exit 3"), own("Never"), lab.AddContainer("other", "sleep", "999"), lab.Grace(1))): "container-failed",
				n.Create(n.Pod("by-rule", lab.Script("exit 42"), never, own("Never", 42))):                                           "crash-loop",
				n.Create(n.Pod("other-code", lab.Script("exit 3"), never, own("Never", 42))):                                         "container-failed",
				n.Create(n.Pod("always", lab.Script("exit 3"), never, own("Always"))):                                                "crash-loop",
			}

			// The second login is refused, and only the first shows that the tag is wrong.
			private := n.NewImage("private")
			private.RequireLogin("team", "right")
			right := n.PullSecret("team", "right")
			n.RunPod("owner", lab.Image(private.Ref), right)
			absent := n.NewImage("absent")
			absent.RequireLogin("team", "right")
			absent.Refuse(http.StatusNotFound)
			typo := n.Create(n.Pod("typo", lab.Image(absent.Ref), right, n.PullSecret("team", "wrong")))
			stranger := n.Create(n.Pod("stranger", lab.Image(private.Ref)))
			offline := n.Create(n.Pod("offline", lab.Image(private.Ref), func(pod *corev1.Pod) { pod.Spec.Containers[0].ImagePullPolicy = corev1.PullNever }))
			for pod, code := range causes {
				n.WaitCause(pod, code)
			}
			for pod, says := range map[*corev1.Pod]string{typo: "was not found", stranger: "denies access", offline: "another pod's pull secret"} {
				n.WaitExplain(pod, says, func(e lab.Explanation) bool {
					return e.Cause.Code == "pull-failed" && strings.Contains(e.Cause.Summary, says)
				})
			}

			// Their retries would take the kubelet's one turn to pull.
			for _, pod := range []*corev1.Pod{typo, stranger} {
				n.Delete(pod)
				n.WaitGone(pod)
			}
			private.StallResolving()
			private.RequireLogin("", "")
			if got := n.WaitCause(n.Create(n.Pod("again", lab.Image(private.Ref))), "pull-slow"); got.Step != "PullImage" {
				t.Errorf("the pod that has the image pulled again: %+v", got)
			}
			n.WaitCause(n.Create(n.Pod("behind", lab.Image(private.Ref))), "pull-queued")
		})
	}
}

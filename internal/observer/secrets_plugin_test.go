package observer

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	restclient "k8s.io/client-go/rest"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"pgregory.net/rapid"

	"github.com/crilens/crilens/internal/cluster"
	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/output/terminal"
)

// plantedCluster has a pod that is in trouble, and a secret in one message of the API server's objects.
type plantedCluster struct {
	pod    corev1.Pod
	node   corev1.Node
	events []corev1.Event
}

// wordyPassword has only words that errors use too, so it passes for an error wherever recognised words are kept.
const wordyPassword = "open the stale gateway"

// The plugin quotes each of these on request. Of the first it always keeps the reason, and of the others only the cause.
var (
	reasonedSources = []string{"error in an event", "probe's output", "hook's output", "controller's event", "pod's message", "scheduler's message", "node's message"}
	statusSources   = []string{"termination message", "error in a status", "error of a start"}
)

func drawPlantedCluster(t *rapid.T, source string) *plantedCluster {
	earlier := metav1.NewTime(time.Now().Add(-5 * time.Minute))
	c := &plantedCluster{node: corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1"}}, pod: corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: "web", UID: "uid", CreationTimestamp: earlier,
			OwnerReferences: []metav1.OwnerReference{{Kind: "Job", Name: "web", Controller: new(true)}},
		},
		Spec: corev1.PodSpec{NodeName: "n1", Containers: []corev1.Container{{Name: "app", Image: "shop:1"}}, RestartPolicy: corev1.RestartPolicyAlways},
		Status: corev1.PodStatus{Phase: corev1.PodPending, StartTime: &earlier, ContainerStatuses: []corev1.ContainerStatus{
			{Name: "app", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ContainerCreating"}}},
		}},
	}}
	oneOf := func(choices ...string) string { return rapid.SampledFrom(choices).Draw(t, "wording") }
	// The kubelet repeats the runtime's errors, and the plugin does not have the request to tell their secrets by.
	failure := drawPlantedCall(t, &cri.PodSandboxConfig{}).failure
	output := drawEcho(t, drawSecret(t)) + " " + wordyPassword + ": " + plantedReason
	event := func(kind, reason, message string) {
		c.events = append(c.events, corev1.Event{
			InvolvedObject: corev1.ObjectReference{Kind: kind, Name: "web", UID: "uid"}, Source: corev1.EventSource{Component: "kubelet"},
			Type: oneOf(corev1.EventTypeWarning, corev1.EventTypeNormal), Reason: reason, Message: message, LastTimestamp: metav1.Now(),
		})
	}
	status := &c.pod.Status.ContainerStatuses[0]
	exited := func(reason, message string) {
		exit := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 1, Reason: reason, Message: message, FinishedAt: metav1.Now()}}
		status.RestartCount, status.State.Waiting.Reason, status.LastTerminationState = 3, "CrashLoopBackOff", exit
		if rapid.Bool().Draw(t, "between syncs") {
			status.State = exit
		}
	}
	switch source {
	case "error in an event":
		event("Pod", oneOf("Failed", "FailedCreatePodSandBox", "FailedMount", "FailedKillPod"), "Error: "+failure)
	case "probe's output":
		event("Pod", oneOf("Unhealthy", "ProbeWarning"), oneOf("Startup", "Readiness", "Liveness")+" probe failed: "+output)
	case "hook's output":
		event("Pod", oneOf("FailedPostStartHook", "FailedPreStopHook"), "Exec lifecycle hook failed - message: "+output)
	case "controller's event":
		event("Job", "FailedCreate", "Error creating: "+failure)
		c.events[0].Namespace, c.events[0].InvolvedObject.UID = "shop", "job"
	case "pod's message":
		c.pod.Status.Phase, c.pod.Status.Reason, c.pod.Status.Message = corev1.PodFailed, "UnexpectedAdmissionError", failure
	case "scheduler's message":
		c.pod.Spec.NodeName = ""
		c.pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: failure}}
	case "node's message":
		ready := corev1.ConditionStatus(oneOf("False", "Unknown"))
		c.node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready, Message: failure}}
	case "termination message":
		exited(oneOf("Error", "OOMKilled", "Completed"), output)
	case "error of a start":
		exited("StartError", failure)
	case "error in a status":
		status.State.Waiting = &corev1.ContainerStateWaiting{Message: failure, Reason: oneOf(
			"ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError", "RunContainerError", "PostStartHookError")}
	}
	return c
}

func (c *plantedCluster) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var answer any
	switch path.Base(r.URL.Path) {
	case "web":
		answer = c.pod
	case "nodes":
		answer = corev1.NodeList{Items: []corev1.Node{c.node}}
	case "pods":
		answer = corev1.PodList{Items: []corev1.Pod{c.pod}}
	case "events":
		var events corev1.EventList
		for _, e := range c.events {
			if (e.Reason == "FailedCreate") == (r.FormValue("fieldSelector") == "reason=FailedCreate") {
				events.Items = append(events.Items, e)
			}
		}
		answer = events
	}
	if strings.Contains(r.URL.Path, "/crilens/") {
		answer = corev1.PodList{} // the chart is not installed
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer)
}

// pluginOutputs has all that the plugin says of the pod, as text and as JSON.
func pluginOutputs(t *rapid.T, client *cluster.Client) string {
	status, err := client.Status(t.Context(), cluster.Scope{Namespace: "shop"}, nil)
	if err != nil {
		t.Fatal(err)
	}
	pod, err := client.ExplainPod(t.Context(), "shop", "web", cluster.Detail{Verbose: true})
	if err != nil {
		t.Fatal(err)
	}
	workload, err := client.ExplainWorkload(t.Context(), "shop", assess.ParseTarget("job/web"), cluster.Detail{Verbose: true})
	if err != nil {
		t.Fatal(err)
	}
	var out bytes.Buffer
	screen := terminal.Screen{Out: &out}
	_, _, _ = terminal.ClusterStatus(screen, status), screen.Explain(pod.Explanation, true), terminal.Workload(screen, workload, true)
	_ = terminal.ShowCluster(screen.Watch("the API server"), status)
	_ = json.NewEncoder(&out).Encode([]any{status, pod, workload})
	return out.String()
}

func TestPlantedSecretsReachNoOutputOfThePlugin(t *testing.T) {
	var current atomic.Pointer[plantedCluster]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { current.Load().ServeHTTP(w, r) }))
	defer server.Close()
	client, err := cluster.NewClient(&restclient.Config{Host: server.URL}, "crilens")
	if err != nil {
		t.Fatal(err)
	}
	for i, source := range append(reasonedSources, statusSources...) {
		t.Run(source, func(t *testing.T) {
			quoted := false
			rapid.Check(t, func(t *rapid.T) {
				c := drawPlantedCluster(t, source)
				current.Store(c)
				client.Logs = false
				piped := pluginOutputs(t, client)
				// The trimmed pod is all that the node's own outputs have of these sources.
				onNode, _ := json.Marshal(kube.Trim(&c.pod))
				for where, text := range map[string]string{"plugin's output": piped, "node's copy of the pod": string(onNode)} {
					for _, secret := range []string{marker, "stale gateway"} {
						if at := strings.Index(text, secret); at >= 0 {
							t.Fatalf("it leaks into the %s: %q", where, text[max(0, at-200):at+len(secret)])
						}
					}
				}
				switch {
				case i >= len(reasonedSources) && !strings.Contains(piped, `"code":`):
					t.Fatalf("the pod has no cause, so the silence proves nothing: %s", piped)
				case i < len(reasonedSources) && !strings.Contains(piped, plantedReason):
					t.Fatalf("the message has lost its reason: %s", piped)
				}
				if !quoted {
					client.Logs = true
					quoted = strings.Contains(pluginOutputs(t, client), marker)
				}
			})
			if !quoted && !t.Failed() {
				t.Error("it is not quoted with --logs")
			}
		})
	}
}

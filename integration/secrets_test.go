package integration

import (
	"encoding/base64"
	"encoding/json"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

func TestPlantedSecretAppearsNowhere(t *testing.T) {
	t.Parallel()
	const secret = "pl4nted-s3cret"
	forms := []string{secret, base64.StdEncoding.EncodeToString([]byte("user:" + secret))}
	n := lab.Shared(t)
	outputs := map[string]string{}
	look := func(pod *corev1.Pod) {
		for _, flag := range []string{"--verbose", "-ojson"} {
			outputs["explain"] += n.Run("crilens", "explain", flag, pod.Namespace+"/"+pod.Name)
		}
		outputs["status"] += n.Run("crilens", "status", "--all") + n.Run("crilens", "status", "--all", "-ojson")
	}

	// Each call that carries the secret runs over its budget or fails, so that crilens has reason to speak of it.
	image := n.StalledImage("private")
	image.RequireLogin("user", secret)
	slow := n.Create(n.Pod("slow",
		lab.Image(image.Ref), n.PullSecret("user", secret), lab.Env("TOKEN", secret),
		lab.Script("trap 'exit 0' TERM; sleep 9999 & wait # "+secret),
		lab.PostStart(lab.Exec("sh", "-c", "echo $TOKEN; until [ -e /tmp/go ]; do sleep 1; done # "+secret, secret)),
		lab.PreStop(lab.Exec("sh", "-c", "echo $TOKEN >&2; exit 1", secret))))
	failing := n.Create(n.Pod("failing", lab.Env("TOKEN", secret), lab.RestartPolicy(corev1.RestartPolicyNever),
		lab.PostStart(lab.Exec("sh", "-c", "echo $TOKEN; echo $TOKEN >&2; exit 1", secret))))
	locked := n.NewImage("locked", registry.RandomLayer(1024))
	locked.RequireLogin("user", "another")
	refused := n.Create(n.Pod("refused", lab.Image(locked.Ref), n.PullSecret("user", secret)))

	n.WaitPodEvent(slow, "StepOverBudget", "PullImage")
	look(slow)
	image.Lift()
	n.WaitPodEvent(slow, "StepOverBudget", "PostStartHook")
	look(slow)
	n.Run("ctr", "-n", "k8s.io", "task", "exec", "--exec-id", "release", n.WaitContainer(slow, lab.App), "touch", "/tmp/go")
	n.Delete(n.WaitRunning(slow))
	n.WaitGone(slow)
	n.WaitPodEvent(failing, "FailedPostStartHook")
	n.WaitPodEvent(refused, "Failed", "401")
	n.WaitSpans(slow, "PullImage", "CreateContainer", "PostStartHook")
	n.WaitSpans(failing, "PostStartHook")
	n.WaitSpans(refused, "PullImage")
	for _, pod := range []*corev1.Pod{slow, failing, refused} {
		look(pod)
	}

	events, err := json.Marshal(n.AllEvents().FromCrilens())
	if err != nil {
		t.Fatal(err)
	}
	outputs["events"], outputs["the log"], outputs["metrics"] = string(events), n.Log(lab.Crilens), n.Metrics().Text
	var spans strings.Builder
	for _, span := range n.Spans("crilens").From("crilens") {
		spans.WriteString(span.JSON + "\n")
	}
	outputs["spans"] = spans.String()

	for where, text := range outputs {
		if !strings.Contains(text, "PostStartHook") {
			t.Errorf("there is no word of the hook in %s, so their silence proves nothing", where)
		}
		for _, form := range forms {
			if at := strings.Index(text, form); at >= 0 {
				t.Errorf("the secret is in %s: …%s", where, text[max(0, at-300):at+len(form)])
			}
		}
	}
}

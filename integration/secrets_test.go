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

// allOutputs has what crilens has said, by where it said it.
type allOutputs map[string]string

func (o allOutputs) addCommands(n *lab.Node, pod *corev1.Pod) {
	for _, flag := range []string{"--verbose", "-ojson"} {
		o["explain"] += n.Run("crilens", "explain", flag, pod.Namespace+"/"+pod.Name)
	}
	o["status"] += n.Run("crilens", "status", "--all") + n.Run("crilens", "status", "--all", "-ojson")
}

func (o allOutputs) addReports(t *testing.T, n *lab.Node) {
	events, err := json.Marshal(n.AllEvents().FromCrilens())
	if err != nil {
		t.Fatal(err)
	}
	o["events"], o["the log"], o["metrics"] = string(events), n.Log(lab.Crilens), n.Metrics().Text
	o["the history"] = n.Run("crilens", "history", "-ojson") + n.Run("sh", "-c", "find "+historyDir+" -type f | xargs cat")
	var spans strings.Builder
	for _, span := range n.Spans("crilens").From("crilens") {
		spans.WriteString(span.JSON + "\n")
	}
	o["spans"] = spans.String()
}

// printsSecret has a sidecar's startup probe print a variable from a Secret, and a container leave it as its termination message.
func printsSecret(n *lab.Node, secret string) (probed, crashing *corev1.Pod) {
	n.Kubectl("create", "secret", "generic", "login", "--from-literal=PW="+secret)
	login := []corev1.EnvFromSource{{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: "login"}}}}
	probed = n.Pod("probed", lab.Sidecar("db"))
	sidecar := &probed.Spec.InitContainers[0]
	sidecar.EnvFrom, sidecar.StartupProbe = login, &corev1.Probe{PeriodSeconds: 2, TimeoutSeconds: 10, FailureThreshold: 1000}
	sidecar.StartupProbe.Exec = &corev1.ExecAction{Command: []string{"sh", "-c", `echo "login with $PW: connection refused"; exit 1`}}
	crashing = n.Pod("crashing", lab.Script("echo $PW | tee /dev/termination-log; exit 1"))
	crashing.Spec.Containers[0].EnvFrom = login
	probed, crashing = n.Create(probed), n.Create(crashing)

	n.WaitPodEvent(probed, "Unhealthy", secret)
	n.WaitPod(crashing, "restarted, with the secret in its status", func(pod *corev1.Pod) bool {
		last := pod.Status.ContainerStatuses
		return len(last) > 0 && last[0].LastTerminationState.Terminated != nil && strings.Contains(last[0].LastTerminationState.Terminated.Message, secret)
	})
	return probed, crashing
}

func TestPluginQuotesAProbeOnlyOnATerminal(t *testing.T) {
	t.Parallel()
	const secret = "pr0bed-s3cret"
	n := lab.SharedDefaults(t)
	n.InstallPlugin()
	probed, crashing := printsSecret(n, secret)

	plugin := "KUBECONFIG=" + lab.AdminKubeconfig + " kubectl crilens "
	piped := func(args string) string { return n.Run("sh", "-c", plugin+args+" -n "+n.Namespace) }
	onTerminal := func(args string) string {
		return n.Run("script", "--quiet", "--return", "--command", plugin+args+" -n "+n.Namespace, "/dev/null")
	}
	requireMentions(t, onTerminal("explain probed"), secret)
	requireMentions(t, piped("explain probed --logs"), secret)

	outputs := allOutputs{
		"a pipe":             piped("explain probed"),
		"JSON":               piped("status -o json"),
		"JSON with --logs":   piped("explain probed -o json --logs"),
		"JSON on a terminal": onTerminal("status -o json"),
		"--logs=false":       onTerminal("explain probed --logs=false"),
	}
	for _, text := range outputs {
		requireMentions(t, text, "Unhealthy", "refused")
	}
	t.Log(outputs["a pipe"])
	outputs["a termination message"] = piped("explain crashing") + piped("explain crashing -o json")
	outputs.addCommands(n, probed)
	outputs.addCommands(n, crashing)
	outputs["the report"] = n.Run("crilens", "report", "--file", "-")
	requireMentions(t, outputs["the report"], "crashing")
	for where, text := range outputs {
		if at := strings.Index(text, secret); at >= 0 {
			t.Errorf("the secret is in %s: …%s", where, text[max(0, at-300):at+len(secret)])
		}
	}
}

func TestPlantedSecretAppearsNowhere(t *testing.T) {
	t.Parallel()
	const secret = "pl4nted-s3cret"
	forms := []string{secret, base64.StdEncoding.EncodeToString([]byte("user:" + secret))}
	n := lab.Shared(t)
	outputs := allOutputs{}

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

	probed, crashing := printsSecret(n, secret)

	n.WaitPodEvent(slow, "StepOverBudget", "PullImage")
	outputs.addCommands(n, slow)
	image.Lift()
	n.WaitPodEvent(slow, "StepOverBudget", "PostStartHook")
	outputs.addCommands(n, slow)
	n.Run("ctr", "-n", "k8s.io", "task", "exec", "--exec-id", "release", n.WaitContainer(slow, lab.App), "touch", "/tmp/go")
	n.Delete(n.WaitRunning(slow))
	n.WaitGone(slow)
	n.WaitPodEvent(failing, "FailedPostStartHook")
	n.WaitPodEvent(refused, "Failed", "401")
	n.WaitSpans(slow, "PullImage", "CreateContainer", "PostStartHook")
	n.WaitSpans(failing, "PostStartHook")
	n.WaitSpans(refused, "PullImage")
	for _, pod := range []*corev1.Pod{slow, failing, refused, probed, crashing} {
		outputs.addCommands(n, pod)
	}

	outputs["the line for a slow pod"] = n.WaitLog(lab.Crilens, "pod was slow", "phase=PodStart", string(slow.UID))
	waitSlowStep(t, n, slow, "hook-hung", hasEnded)
	outputs.addReports(t, n)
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

func TestSecretsThatErrorsRepeatAppearNowhere(t *testing.T) {
	t.Parallel()
	const secret = "r3peatedS3cret"
	n := lab.Shared(t)
	initRuns := func(name, command string) *corev1.Pod {
		pod := n.Pod(name, lab.InitContainer("init", command))
		pod.Spec.InitContainers[0].Env = []corev1.EnvVar{{Name: "PW", Value: secret}}
		return n.Create(pod)
	}
	quotes := initRuns("quotes", `/bin/app --name "web" --password=$(PW)`)
	lines := initRuns("lines", "/bin/app\n$(PW)")

	network := n.Pod("network")
	n.FailCNI(network, "no IP addresses available: the last is held by pod payroll/ledger-0 (agent[48151]): "+
		"https://admin:"+secret+"@127.0.0.1:2379/v3?token="+secret)
	n.Create(network)

	// The registry redirects to itself, until the client gives up and quotes the URL.
	image := n.NewImage("moved")
	image.Redirect("/v2/" + n.Namespace + `/moved/manifests/v1?name="web"&sig=` + secret)
	redirected := n.Create(n.Pod("redirected", lab.Image(image.Ref)))
	login := n.Create(n.Pod("login", lab.Image("robot:"+secret+"@"+registry.Host+"/shop:1")))

	unconfigured := n.Pod("unconfigured")
	unconfigured.Spec.Containers[0].EnvFrom = []corev1.EnvFromSource{
		{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: "db-login"}}},
	}
	n.Create(unconfigured)

	// The kubelet's own events show that each secret did reach an error.
	n.WaitPodEvent(quotes, "Failed", secret)
	n.WaitPodEvent(lines, "Failed", secret)
	n.WaitPodEvent(network, "FailedCreatePodSandBox", secret, "ledger-0")
	n.WaitPodEvent(redirected, "Failed", secret)
	n.WaitPodEvent(login, "InspectFailed", secret)

	n.WaitCause(login, "pull-failed")
	if cause := n.WaitCause(unconfigured, "container-config-error").Cause; !strings.Contains(cause.Summary, `secret "db-login" not found`) {
		t.Errorf("the cause does not say what is missing: %+v", cause)
	}
	t.Log(n.WaitPodEvent(network, "StepOverBudget", "no IP addresses available").Message)
	for _, name := range []string{"payroll", "ledger", "48151"} {
		if events := n.PodEvents(network).FromCrilens().Mentioning(name); len(events) > 0 {
			t.Errorf("the pod's events name %s: %s", name, events)
		}
	}

	outputs := allOutputs{}
	for pod, want := range map[*corev1.Pod]string{
		quotes: "no such file or directory", lines: "no such file or directory", network: "pod payroll/ledger-0",
		redirected: "redirects", login: "InvalidImageName",
	} {
		outputs.addCommands(n, pod)
		if got := n.Run("crilens", "explain", "-ojson", pod.Namespace+"/"+pod.Name); !strings.Contains(got, want) {
			t.Errorf("explain %s has lost %q: %s", pod.Name, want, got)
		}
	}
	for pod, step := range map[*corev1.Pod]string{quotes: "StartContainer", lines: "StartContainer", network: "RunPodSandbox", redirected: "PullImage"} {
		n.WaitSpans(pod, step)
	}
	n.Delete(network)
	n.WaitLog(lab.Crilens, "pod was slow", string(network.UID), "no IP addresses available")
	outputs.addReports(t, n)
	requireMentions(t, outputs["the history"], "no IP addresses available")
	for where, text := range outputs {
		if at := strings.Index(text, secret); at >= 0 {
			t.Errorf("the secret is in %s: …%s", where, text[max(0, at-300):at+len(secret)])
		}
	}
}

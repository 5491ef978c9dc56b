package integration

import (
	"net/http"
	"strings"
	"testing"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// A failing pod, and what crilens is to say of it.
type failing struct {
	pod        *corev1.Pod
	code, says string
	// program begins its command, which prints shows.
	program, shows string
}

func requireExplained(t *testing.T, n *lab.Node, pods ...failing) {
	t.Helper()
	for _, f := range pods {
		t.Run(f.pod.Name, func(t *testing.T) {
			n := n.For(t)
			cause := n.WaitExplain(f.pod, f.code+": "+f.says, func(e lab.Explanation) bool {
				return (e.Cause.Code == f.code || f.code == "step-failed" && e.Cause.Code == "retry-loop") && strings.Contains(e.Cause.Summary, f.says)
			}).Cause
			t.Logf("%s\n%s\n%v", cause.Summary, cause.Advice, cause.Evidence)
			if cause.Command == "" || !strings.HasPrefix(cause.Command, f.program) {
				t.Fatalf("the command is %q, want %s", cause.Command, f.program)
			}
			// A second look could fall on the kubelet's next attempt, which has no command.
			requireMentions(t, n.Run("sh", "-ec", cause.Command), f.shows)
		})
	}
}

func app(change func(*corev1.Container)) lab.PodOption {
	return func(pod *corev1.Pod) { change(&pod.Spec.Containers[0]) }
}

func runs(command ...string) lab.PodOption {
	return app(func(c *corev1.Container) { c.Command = command })
}

func probed(port int32) *corev1.Probe {
	return &corev1.Probe{PeriodSeconds: 1, ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{
		Path: "/passwd", Port: intstr.FromInt32(port), HTTPHeaders: []corev1.HTTPHeader{{Name: "X-Key", Value: "s3cret"}},
	}}}
}

func serves(address string, probe int32) lab.PodOption {
	return app(func(c *corev1.Container) {
		c.Command = []string{"sh", "-c", `mkdir /www; echo ok >/www/passwd; trap exit TERM; busybox httpd -f -h /www -p "$0" & wait`, address}
		c.ReadinessProbe = probed(probe)
	})
}

func TestErrorsAndReadinessAreExplained(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{ParallelPulls: true})
	create := func(name string, options ...lab.PodOption) *corev1.Pod { return n.Create(n.Pod(name, options...)) }
	private := n.NewImage("private")
	private.RequireLogin("robot", "s3cret")
	empty := n.Registry.Add("empty", oci.ImageConfig{Cmd: []string{}}, n.Busybox)
	nobody := n.Registry.Add("nobody", oci.ImageConfig{User: "ghost"}, n.Busybox)

	leaving := n.RunPod("leaving")
	refusal := n.FailCNIDel(leaving, "error getting ClusterInformation: connection is unauthorized: Unauthorized")
	n.Delete(leaving)
	firewall := n.DropPort(8181)
	dropped := create("dropped", serves("8181", 8181))
	patient := create("patient", app(func(c *corev1.Container) { c.StartupProbe = probed(80); c.StartupProbe.FailureThreshold = 600 }))
	teapot := create("teapot", refusedImage(n, "toomanyrequests", http.StatusTeapot))

	requireExplained(t, n,
		failing{leaving, "step-failed", "refuses its credentials", "kubectl", "leaving"},
		failing{create("limited", refusedImage(n, "limited", http.StatusTooManyRequests), n.PullSecret("a", "b")), "pull-failed", "limits the rate", "kubectl", "login"},
		failing{create("mute", lab.Image(n.MuteResolver()+"/shop:1")), "pull-failed", "DNS server gives no answer", "grep", "no address"},
		failing{create("private", lab.Image(private.Ref)), "pull-failed", "denies access", "", ""},
		failing{create("typo", lab.Image(registry.Host+"/absent:v1")), "pull-failed", "not found in the registry", "kubectl", "absent:v1"},
		failing{teapot, "pull-failed", "418", "kubectl", "418"},
		failing{create("program", runs("permission denied")), "crash-loop", "not found in the image", "kubectl", "permission denied"},
		failing{create("folder", runs("/bin")), "crash-loop", "may execute", "", ""},
		failing{create("mount", lab.Volume("bin/busybox", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}), func(pod *corev1.Pod) {
			pod.Spec.Volumes[0].Name, pod.Spec.Containers[0].VolumeMounts[0].Name = "data", "data"
		}), "crash-loop", "a directory where the container has a file", "kubectl", "/bin/busybox"},
		failing{create("empty", lab.Image(empty.Ref)), "step-failed", "gives a command", "", ""},
		failing{create("nobody", lab.Image(nobody.Ref)), "step-failed", "names a user", "", ""},
		failing{create("hook", lab.PostStart(lab.Exec("absent"))), "hook-failed", "not found in the image", "kubectl", "absent"},

		failing{dropped, "not-ready", "app is not passing its readiness probe (HTTP, port 8181): it listens, but the kubelet's connections do not get through", "ip", "8181 drop"},
		failing{create("local", serves("127.0.0.1:80", 80)), "not-ready", "only on localhost", "kubectl", `"port":80`},
		failing{create("port", serves("8080", 80)), "not-ready", "nothing listens", "kubectl", ""},
		failing{create("gate", func(pod *corev1.Pod) {
			pod.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "example.com/balancer"}}
		}), "not-ready", "readiness gate example.com/balancer is not set", "kubectl", "ReadinessGatesNotReady"},
	)

	if advice := n.Explain(teapot).Cause.Advice; strings.Contains(advice, "secret") {
		t.Errorf("an unknown error has the advice %q", advice)
	}
	if e := n.Explain(patient); e.Cause.Code != "" || !strings.Contains(e.Doing, "startup probe allows") {
		t.Errorf("a pod within its startup allowance is explained as %+v", e)
	}
	n.WaitExplain(dropped, "SYN_SENT", func(e lab.Explanation) bool {
		return len(e.Cause.Evidence) > 1 && strings.Contains(e.Cause.Evidence[1].Text, "SYN_SENT")
	})
	if row, _ := n.Status().Find(dropped); row.Cause.Code != "not-ready" || row.OverBudget || row.Container != lab.App || row.Since.IsZero() {
		t.Errorf("status has %+v", row)
	}
	text := n.Run("crilens", "status") + n.Run("crilens", "explain", "--verbose", "dropped")
	if t.Log(text); strings.Contains(text, "s3cret") || strings.Contains(text, "passwd") {
		t.Error("a probe's path or header is shown")
	}
	if events := n.PodEvents(dropped).FromCrilens().Mentioning("probe"); len(events) > 0 {
		t.Errorf("a pod that is not Ready has events: %s", events)
	}
	firewall.Lift()
	refusal.Lift()
	n.WaitExplain(dropped, "no cause", func(e lab.Explanation) bool { return e.Cause.Code == "" })
}

func TestSnapshotExplainsErrorsAndReadiness(t *testing.T) {
	t.Parallel()
	n := lab.SharedWithoutCrilens(t)
	limited := n.NewImage("limited")
	limited.Refuse(http.StatusTooManyRequests)
	nobody := n.Registry.Add(n.Namespace+"/nobody", oci.ImageConfig{User: "ghost"}, n.Busybox)
	hook := n.Create(n.Pod("hook", lab.PostStart(lab.Exec("absent")), lab.Grace(1)))
	n.WaitCause(hook, "hook-failed")
	requireExplained(t, n,
		failing{pod: n.Create(n.Pod("nobody", lab.Image(nobody.Ref))), code: "step-failed", says: "names a user"},
		failing{pod: n.Create(n.Pod("local", serves("127.0.0.1:80", 80))), code: "not-ready", says: "only on localhost"},
		failing{pod: n.Create(n.Pod("limited", lab.Image(limited.Ref))), code: "pull-failed", says: "limits the rate"},
		failing{pod: n.Create(n.Pod("program", runs("absent"))), code: "crash-loop", says: "not found in the image"},
	)
}

// refusedImage gives a pod a new image, for which the registry answers with that HTTP status.
func refusedImage(n *lab.Node, name string, status int) lab.PodOption {
	image := n.NewImage(name)
	image.Refuse(status)
	return lab.Image(image.Ref)
}

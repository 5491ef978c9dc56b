package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// Only a pod that gets this label can be cut, and then in any call that an imitation could be taken for.
const cutAtOnce = `overrides:
  - match: {labels: {cut: at-once}}
    enforce:
      deadlines: {RunPodSandbox: 1s, CreateContainer: 1s, StartContainer: 1s, StopPodSandbox: 1s, StopContainer: 1s}
`

// The imitator shares the node's PID namespace. Its hook runs what look like a CNI plugin, a stopped shim and runc, for
// itself and for two victims: one whose hook hangs, and one in RunPodSandbox. Any of them, if believed, would outrank the
// true cause.
func TestImitationsBringNoCauseAndNoCut(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]lab.Options{
		"proxy":    {Config: lab.ShortBudgets + cutAtOnce},
		"snapshot": {WithoutCrilens: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var n *lab.Node
			if options.WithoutCrilens {
				n = lab.SharedWithoutCrilens(t)
			} else {
				n = lab.Start(t, options)
			}
			hung := imitate(n)
			waitOwnCauses(n, hung)
			if options.WithoutCrilens {
				return
			}

			starting := hung[0].pod
			for _, h := range hung[1:] {
				n.Kubectl("label", "pod", h.pod.Name, "cut=at-once")
			}
			n.Throughout(4*time.Second, "each pod keeps its cause", func() error { return ownCauses(n, hung) })
			if cuts := n.Metrics().Sum("crilens_calls_cut_total"); cuts > 0 {
				t.Errorf("%v calls were cut:\n%s", cuts, n.AllEvents().Reason("DeadlineEnforced"))
			}
			for _, code := range []string{"cni-hung", "shim-unresponsive"} {
				if wrong := n.AllEvents().Mentioning(code); len(wrong) > 0 {
					t.Errorf("an imitation was believed:\n%s", wrong)
				}
			}
			// The same label does cut a call that really hangs, and the message has the true cause.
			n.Kubectl("label", "pod", starting.Name, "cut=at-once")
			n.WaitPodEvent(starting, "DeadlineEnforced", "RunPodSandbox", "oci-runtime-hung")
		})
	}
}

// imitate returns the victim in RunPodSandbox, the victim in its hook, and the imitator.
func imitate(n *lab.Node) []hungPod {
	starting := runcHangsForTheSandbox(n)
	hooked := n.Create(n.Pod("victim", lab.PostStart(lab.Exec("sleep", "9999"))))
	container, sandbox := n.WaitContainer(hooked, lab.App), n.Sandboxes(hooked)[0].Id

	madeUp := strings.Repeat("ab", 32)
	script := fmt.Sprintf(`cd /tmp
printf '#!/bin/sh\nsleep 9999; true\n' > runc; chmod +x runc
cp runc portmap; cp runc containerd-shim-runc-v2
echo '{"annotations": {"io.kubernetes.cri.sandbox-uid": "%[2]s"}}' > config.json
for uid in %[1]s %[2]s $OWN_UID; do (CNI_COMMAND=ADD CNI_ARGS=K8S_POD_UID=$uid ./portmap &); done
for id in %[3]s %[5]s; do (./containerd-shim-runc-v2 -id $id & sleep 1; kill -STOP $!) > /dev/null 2>&1; done
(./runc start %[4]s &)
exec ./runc create %[5]s`, starting.pod.UID, hooked.UID, sandbox, container, madeUp)
	// The container's own process is a child of the real shim, and gets its environment from the real runc.
	pod := n.Pod("imitator", lab.PostStart(lab.Exec("sh", "-c", script)),
		lab.Env("CNI_COMMAND", "ADD"), lab.Env("CNI_ARGS", "K8S_POD_UID="+string(starting.pod.UID)))
	app := &pod.Spec.Containers[0]
	app.Env = append(app.Env, corev1.EnvVar{
		Name: "OWN_UID", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}},
	})
	pod.Spec.HostPID = true
	n.Create(pod)
	pidOf(n, "/bin/sh", "./runc", "create", madeUp)

	return []hungPod{
		starting,
		{pod: hooked, code: "hook-hung", step: "PostStartHook", says: "postStart hook"},
		{pod: pod, code: "hook-hung", step: "PostStartHook", says: "postStart hook"},
	}
}

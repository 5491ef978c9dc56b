package integration

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// A probe's process is in the container beside the main one, and does the opposite with SIGTERM.
func TestStopIsJudgedByTheMainProcessAndItsSignal(t *testing.T) {
	t.Parallel()
	for name, node := range map[string]func(lab.T) *lab.Node{"proxy": lab.SharedDefaults, "snapshot": lab.SharedWithoutCrilens} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := node(t)
			const drains, deaf = "trap 'sleep 9999' TERM; sleep 9999 & wait", "trap '' TERM; sleep 9999"
			run := func(name, main, probe string, options ...lab.PodOption) *corev1.Pod {
				pod := n.Pod(name, append(options, lab.Script(main), lab.Grace(120), lab.ReadinessProbe("sh", "-c", "[ -e /tmp/seen ] || exec touch /tmp/seen; "+probe))...)
				pod.Spec.Containers[0].ReadinessProbe.TimeoutSeconds = 600
				return n.Create(pod)
			}
			signalled := func(signal string) lab.PodOption {
				return lab.Image(n.Registry.Add(n.Namespace+"/"+strings.ToLower(signal), oci.ImageConfig{StopSignal: signal}, n.Busybox).Ref)
			}
			want := map[*corev1.Pod]string{
				run("drains", drains, deaf):                         "draining",
				run("deaf", deaf, drains):                           "sigterm-ignored",
				run("named", deaf, drains, signalled("SIGTERM")):    "sigterm-ignored",
				run("quits", drains, deaf, signalled("SIGQUIT")):    "unknown",
				run("resizes", deaf, drains, signalled("SIGWINCH")): "unknown",
			}
			for pod := range want {
				n.WaitRunning(pod)
			}
			time.Sleep(2 * time.Second) // each has begun its second probe
			for pod := range want {
				n.Delete(pod)
			}
			for pod, code := range want {
				if code != "unknown" {
					n.WaitCause(pod, code)
				}
			}
			n.Throughout(6*time.Second, "no pod has another's cause", func() error {
				status := n.Status("--all")
				for pod, code := range want {
					if report, _ := status.Find(pod); cmp.Or(report.Cause.Code, "unknown") != code {
						return fmt.Errorf("%s has %+v", pod.Name, report.Cause)
					}
				}
				return nil
			})
		})
	}
}

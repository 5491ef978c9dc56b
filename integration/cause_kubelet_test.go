package integration

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// The provider hangs throughout, so that each other fault also shows that it takes no blame for the provider's pod,
// nor the provider for its pods.
func TestWhatHoldsUpTheKubeletIsNamed(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{
		APIRelay: true, CredentialProvider: true,
		Config:  lab.ShortBudgets + "kubeconfig: " + lab.DirectKubeconfig,
		Kubelet: "nodeStatusUpdateFrequency: 2s",
	})
	k := kubeletFaults{t: t, n: n, proxied: n.Source() == "proxy"}
	identity := n.MuteIdentityService()
	k.private = n.Create(n.Pod("private", lab.Image(n.PrivateImage("shop").Ref)))
	created := time.Now()
	// With two plugins, the right one has to be told.
	gpu, other := n.StartDevicePlugin("example.com/gpu"), n.StartDevicePlugin("acme.io/gpu")
	k.checkProvider(created)
	gpu.WaitOffered()
	other.WaitOffered()
	k.checkDevicePlugin(gpu, other)
	k.checkDisconnected()
	if k.proxied {
		k.checkPreferredAllocation(other)
		k.checkProviderIsKilled()
	}
	identity.Lift()
}

type kubeletFaults struct {
	t       *testing.T
	n       *lab.Node
	proxied bool
	// private waits for the credential provider.
	private *corev1.Pod
}

// want waits for each pod to have the cause, with all the parts in its summary or evidence, and returns the first's.
func (k kubeletFaults) want(code string, since time.Time, parts []string, pods ...*corev1.Pod) (cause lab.Cause) {
	k.t.Helper()
	for _, view := range slices.Backward(k.n.Views()) {
		view.Eventually(fmt.Sprintf("the %s has %s, with %q", view.Source(), code, parts), func() error {
			status := view.Status("--all")
			for i, pod := range pods {
				report, _ := status.Find(pod)
				text := fmt.Sprintf("%+v", report.Cause)
				for _, part := range parts {
					if report.Cause.Code != code || !strings.Contains(text, part) {
						time.Sleep(500 * time.Millisecond)
						return fmt.Errorf("pod %s has %+v", pod.Name, report)
					}
				}
				if i == 0 {
					cause = report.Cause
				}
			}
			// Once the kubelet has killed the provider and asks it anew, a snapshot allows for the back-off.
			if report, _ := status.Find(k.private); report.Cause.Code != "credential-provider-hung" && (view.Source() != "snapshot" || !strings.HasPrefix(report.Doing, "credential provider")) {
				return fmt.Errorf("the provider's pod has %+v", report)
			}
			return nil
		})
		view.Record(pods[0], code)
	}
	k.t.Logf("after %.1fs: %+v", time.Since(since).Seconds(), cause)
	if k.proxied {
		for _, pod := range pods {
			k.n.WaitPodEvent(pod, "StepOverBudget", code)
		}
	}
	return cause
}

func (k kubeletFaults) checkProvider(since time.Time) {
	cause := k.want("credential-provider-hung", since, []string{"lab-credential-provider", lab.IdentityService}, k.private)
	if out := k.n.Run("sh", "-c", cause.Command); !strings.Contains(out, "lab-credential") || strings.Contains(out, lab.ProviderUser) {
		k.t.Errorf("%s printed %s", cause.Command, out)
	}
	outputs := allOutputs{}
	outputs.addCommands(k.n, k.private)
	outputs["events"] = k.n.AllEvents().FromCrilens().String() + k.n.Log(lab.Crilens)
	for name, text := range outputs {
		if strings.Contains(text, lab.ProviderUser) || strings.Contains(text, lab.ProviderPassword) {
			k.t.Errorf("%s has the provider's argument or variable:\n%s", name, text)
		}
	}
}

func (k kubeletFaults) checkProviderIsKilled() {
	k.n.WaitPodEvent(k.private, "Failed", "ErrImagePull")
	k.n.Throughout(5*time.Second, "the provider keeps the blame", func() error {
		if cause := k.n.Explain(k.private).Cause; cause.Code != "credential-provider-hung" {
			return fmt.Errorf("the cause is %+v", cause)
		}
		return nil
	})
	k.t.Logf("once killed: %+v", k.n.Explain(k.private).Cause)
}

func (k kubeletFaults) checkDevicePlugin(gpu, other *lab.DevicePlugin) {
	n := k.n
	leaving := n.RunPod("leaving")
	preStart, allocate, began := other.Hang("PreStartContainer"), gpu.Hang("Allocate"), time.Now()
	preparing := n.Create(n.Pod("preparing", other.Device))
	n.WaitPod(preparing, "admitted", func(pod *corev1.Pod) bool { return pod.Status.StartTime != nil })
	wanting, later := n.Create(n.Pod("wanting", gpu.Device)), n.Create(n.Pod("later"))
	n.Delete(leaving)

	cause := k.want("device-plugin-hung", began, []string{gpu.Resource + " has not answered Allocate", gpu.Pod.Name}, wanting, later, leaving)
	n.Run("sh", "-c", cause.Command)
	k.want("device-plugin-hung", began, []string{other.Resource + " has not answered PreStartContainer", other.Pod.Name}, preparing)
	k.wantNodeStalled("device-plugin-hung")
	preStart.Lift()
	allocate.Lift()
	n.WaitRunning(later)
	n.WaitGone(leaving)
}

func (k kubeletFaults) checkPreferredAllocation(plugin *lab.DevicePlugin) {
	n := k.n
	plugin.Hang("GetPreferredAllocation")
	began, choosing := time.Now(), n.Create(n.Pod("choosing", plugin.Device))
	cause := k.want("device-plugin-hung", began, []string{plugin.Resource + " has not answered GetPreferredAllocation"}, choosing)
	// As the advice says.
	if err := n.SignalProcess(cause.Chain[len(cause.Chain)-1].PID, syscall.SIGKILL); err != nil {
		k.t.Fatal(err)
	}
	n.WaitPhase(choosing, corev1.PodFailed)
}

func (k kubeletFaults) checkDisconnected() {
	n := k.n
	deleted := n.RunPod("deleted")
	relay, began := n.StopAPIRelay(), time.Now()
	unheard := n.Create(n.Pod("unheard"))
	n.Delete(deleted)
	cause := k.want("kubelet-disconnected", began, []string{"Lease"}, unheard, deleted)
	if out := n.Run("sh", "-c", cause.Command); !strings.HasSuffix(out, "Z") {
		k.t.Errorf("%s printed %q", cause.Command, out)
	}
	k.wantNodeStalled("kubelet-disconnected")

	// Its Lease stands still just the same.
	stopped := n.Freeze(lab.Kubelet)
	for _, view := range n.Views() {
		view.WaitCause(unheard, "kubelet-stalled")
	}
	stopped.Lift()
	relay.Lift()
	n.WaitRunning(unheard)
}

func (k kubeletFaults) wantNodeStalled(code string) {
	k.t.Helper()
	if !k.proxied {
		return
	}
	k.n.WaitNodeEvent("NodeStalled", code)
	if events := k.n.NodeEvents().Reason("NodeStalled").Mentioning(code); len(events) != 1 {
		k.t.Errorf("the Node has\n%s", events)
	}
}

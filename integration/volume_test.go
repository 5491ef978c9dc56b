package integration

import (
	"fmt"
	"math"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

func TestVolumeWaits(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]func(*testing.T, volumeCase){
		"missing Secret":  missingSecret,
		"hanging unmount": hangingUnmount,
		"fsGroup":         ownershipOfManyFiles,
		"resource claim":  stuckResourceClaim,
		"huge emptyDir":   hugeEmptyDir,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, volumeCase{lab.Shared(t), t, true})
		})
		t.Run(name+" in a snapshot", func(t *testing.T) {
			t.Parallel()
			test(t, volumeCase{lab.SharedWithoutCrilens(t), t, false})
		})
	}
}

type volumeCase struct {
	*lab.Node
	t       *testing.T
	proxied bool
}

// expect waits until explain and, with the proxy, the pod's events say what holds up the pod.
func (n volumeCase) expect(pod *corev1.Pod, step, code, summary string) lab.Explanation {
	n.t.Helper()
	got := n.WaitExplain(pod, fmt.Sprintf("%s in %s: %s", code, step, summary), func(e lab.Explanation) bool {
		return e.Step == step && e.Cause.Code == code && strings.Contains(e.Cause.Summary, summary)
	})
	if n.proxied {
		n.WaitPodEvent(pod, "StepOverBudget", step, summary)
		checkNoSecretsOfTheNode(n.t, n.PodEvents(pod))
	}
	return got
}

func missingSecret(t *testing.T, n volumeCase) {
	pod := n.Create(n.Pod("web",
		lab.Volume("scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}),
		lab.Volume("tls", corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "web-tls"}})))
	n.expect(pod, "VolumeSetup", "volume-not-ready", "volume tls (Secret web-tls) is not mounted yet")
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "web-tls"}}
	if _, err := n.Client.CoreV1().Secrets(n.Namespace).Create(t.Context(), secret, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	n.WaitRunning(pod)
}

// The kubelet can neither prepare nor release a resource claim that nobody has made from its template.
func stuckResourceClaim(t *testing.T, n volumeCase) {
	token := corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{}}
	pod := n.Pod("gpu", lab.Volume("token", token), n.NewHostPathVolume().WithFSGroup("data"))
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimTemplateName: new("gpu")}}
	pod = n.Create(pod)
	noVolumeIsBlamed := func(state string) {
		t.Helper()
		n.Throughout(4*time.Second, "no volume is blamed for a pod that is "+state, func() error {
			if e := n.Explain(pod); e.State != state || !slices.Contains([]string{"", "unknown", "retry-loop"}, e.Cause.Code) {
				return fmt.Errorf("got %+v", e)
			}
			return nil
		})
	}
	n.WaitPodEvent(pod, "FailedPrepareDynamicResources")
	n.WaitExplain(pod, "no volume as its cause", func(e lab.Explanation) bool { return e.Cause.Code == "unknown" || e.Cause.Code == "retry-loop" })
	noVolumeIsBlamed("starting")

	n.Delete(pod)
	n.WaitExplain(pod, "its deletion", func(e lab.Explanation) bool { return e.State == "stopping" && e.Cause.Code != "" })
	noVolumeIsBlamed("stopping")
	n.Run("mountpoint", fmt.Sprintf("%s/pods/%s/volumes/kubernetes.io~projected/token", n.Folders.KubeletRoot, pod.UID))

	// A status with no claim's name says that none is needed.
	n.Kubectl("patch", "pod", pod.Name, "--subresource=status", "-p", `{"status":{"resourceClaimStatuses":[{"name":"gpu"}]}}`)
	n.WaitGone(pod)
}

func hangingUnmount(t *testing.T, n volumeCase) {
	volume := n.NewLocalVolume(0)
	pod := n.RunPod("db", volume.WithFSGroup("data"))
	lift := hangUnmount(t, n.Node, pod)
	n.Delete(pod)
	n.expect(pod, "VolumeTeardown", "volume-not-released", "volume data (claim "+volume.Name+") is still mounted")
	n.WaitExplain(pod, "the umount that hangs", func(e lab.Explanation) bool {
		return slices.ContainsFunc(e.Cause.Evidence, func(fact lab.Evidence) bool { return strings.HasPrefix(fact.Text, "umount (") })
	})
	lift()
	n.WaitGone(pod)
}

// hangUnmount puts a umount first on the kubelet's PATH that does not return for the pod's volumes.
func hangUnmount(t *testing.T, n *lab.Node, pod *corev1.Pod) (lift func()) {
	t.Helper()
	const wrapper = "/usr/local/bin/umount"
	umount, err := exec.LookPath("umount")
	if err != nil {
		t.Fatal(err)
	}
	n.WriteFile(wrapper, fmt.Sprintf("#!/bin/sh\ncase \"$*\" in *%s*) while [ -e $0 ]; do sleep 0.2; done; esac\nexec %s \"$@\"\n", pod.UID, umount))
	n.Run("chmod", "+x", wrapper)
	lift = func() { n.Remove(wrapper) }
	t.Cleanup(lift)
	return lift
}

func ownershipOfManyFiles(t *testing.T, n volumeCase) {
	volume := n.NewLocalVolume(20_000)
	folders := n.InnermostFolders(volume.Path)
	holds := []*lab.Fault{n.HoldAt(lab.Kubelet, folders[len(folders)/5]), n.HoldAt(lab.Kubelet, folders[len(folders)*3/4])}
	pod := n.Create(n.Pod("db", volume.WithFSGroup("data")))
	for _, held := range holds {
		held.WaitHit()
		got := n.expect(pod, "VolumeSetup", "volume-ownership", "fsGroup 2000 to every file of volume data")
		if truth := 100 * volume.OwnedShare(); math.Abs(got.Progress.Done-truth) > 15 || !strings.Contains(got.Cause.Advice, "OnRootMismatch") {
			t.Errorf("at %.0f%%: %+v", truth, got)
		}
		held.Lift()
	}
	n.WaitRunning(pod)
}

func hugeEmptyDir(_ *testing.T, n volumeCase) {
	pod := n.RunPod("cache", lab.Volume("scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}))
	path := fmt.Sprintf("%s/pods/%s/volumes/kubernetes.io~empty-dir/scratch", n.Folders.KubeletRoot, pod.UID)
	n.FillFolder(path, 4000)
	folders := n.InnermostFolders(path)
	held := n.HoldAt(lab.Kubelet, folders[len(folders)/2])
	n.Delete(pod)
	n.expect(pod, "VolumeTeardown", "volume-not-released", "volume scratch (emptyDir) is still being emptied")
	held.Lift()
	n.WaitGone(pod)
}

// Nothing holds the kubelet here, so this also checks the time left.
func TestLongOwnershipEstimateOnAMillionFiles(t *testing.T) {
	n := lab.Start(t, lab.Options{Config: "budgets: {VolumeSetup: 3s}"})
	volume := n.NewLocalVolume(1_000_000)
	pod := n.Create(n.Pod("db", volume.WithFSGroup("data")))
	n.WaitCause(pod, "volume-ownership")

	var worst float64
	var ends []time.Time
	for ; ; time.Sleep(time.Second) {
		before := 100 * volume.OwnedShare()
		got := n.Explain(pod)
		after := 100 * volume.OwnedShare()
		if after == 100 {
			break
		}
		if got.Cause.Code != "volume-ownership" {
			t.Fatalf("at %.0f%%: %+v", after, got)
		}
		worst = max(worst, before-got.Progress.Done, got.Progress.Done-after)
		if after >= 25 {
			ends = append(ends, time.Now().Add(time.Duration(got.Progress.ETASeconds*float64(time.Second))))
		}
	}
	var worstEnd time.Duration
	for _, end := range ends {
		worstEnd = max(worstEnd, time.Until(end).Abs())
	}
	t.Logf("the walk took %s; the share was at most %.1f points off, and after the first quarter (%d looks) the end at most %s",
		time.Since(pod.CreationTimestamp.Time).Round(time.Second), worst, len(ends), worstEnd.Round(time.Second))
	if worst > 15 || len(ends) == 0 {
		t.Error("want it within 15 points, over several looks")
	}
	n.WaitPodEvent(pod, "StepOverBudget", "fsGroup 2000", "% done")
	n.WaitRunning(pod)
}

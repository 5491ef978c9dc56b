package integration

import (
	"context"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

const mebibyte = 1 << 20

func TestStalledPullAndItsQueue(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]lab.Options{
		"proxy":                      {Config: lab.ShortBudgets},
		"snapshot of containerd 1.6": {WithoutCrilens: true, Containerd: lab.Containerd16},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := lab.Start(t, options)
			image := n.StalledImage("ledger")
			stuck := n.Create(n.Pod("ledger", lab.Image(image.Ref)))
			n.WaitStalled(image)
			other := n.For(t)
			queued := other.Create(other.Pod("web", lab.Image(other.NewImage("web", registry.RandomLayer(1024)).Ref)))
			unwanted := other.Create(other.Pod("unwanted", lab.Image(other.NewImage("unwanted", registry.RandomLayer(1024)).Ref)))
			n.RunPod("needs-no-pull")

			if got := n.WaitCause(queued, "pull-queued"); got.Step != "PullQueue" || !strings.Contains(got.Cause.Evidence[0].Text, image.Ref) {
				t.Errorf("the queued pod: %+v", got)
			}
			n.WaitCause(unwanted, "pull-queued")
			n.Delete(unwanted)
			got := n.WaitCause(stuck, "pull-stalled")
			if got.Step != "PullImage" || got.Progress.Done != 4*mebibyte || got.Progress.Total != shownSize(n, image) {
				t.Errorf("the stalled pod: %+v", got)
			}
			if !options.WithoutCrilens {
				n.WaitPodEvent(stuck, "StepOverBudget", "has stood at "+halfStored)
				n.WaitPodEvent(queued, "StepOverBudget", "is queued behind another pull")
				n.WaitPodEvent(unwanted, "StepOverBudget", "is queued behind another pull", "deletion")
				checkNoSecretsOfTheNode(t, n.AllEvents())
				if leaked := n.PodEvents(queued).Mentioning("ledger"); len(leaked) > 0 {
					t.Errorf("another namespace reads:\n%s", leaked)
				}
			}

			n.Delete(stuck)
			for pod, code := range map[*corev1.Pod]string{stuck: "pull-stalled", unwanted: "pull-queued"} {
				n.WaitExplain(pod, code+" in the way of its deletion", func(e lab.Explanation) bool {
					return e.State == "stopping" && e.Cause.Code == code && strings.Contains(e.Cause.Summary, "deletion")
				})
			}
			image.Lift()
			n.WaitGone(stuck)
			n.WaitGone(unwanted)
			n.WaitRunning(queued)
		})
	}
}

// The status of a pod tells of its failed pull for as long as the retry is queued or hangs.
func TestRetriedPullIsNotTakenForBackOff(t *testing.T) {
	t.Parallel()
	failOnce := func(n *lab.Node, image *registry.Image) *corev1.Pod {
		image.RequireLogin("user", "password")
		pod := n.Create(n.Pod("retry", lab.Image(image.Ref)))
		n.WaitCause(pod, "pull-failed")
		return pod
	}
	requireStaleStatus := func(t *testing.T, n *lab.Node, pod *corev1.Pod) {
		t.Helper()
		if state := n.Get(pod).Status.ContainerStatuses[0].State; state.Waiting == nil || !strings.Contains(state.Waiting.Reason, "ImagePull") {
			t.Errorf("the status does not tell of the failed pull, so this proves nothing: %v", state)
		}
	}

	t.Run("queued", func(t *testing.T) {
		t.Parallel()
		n := lab.Start(t, lab.Options{Config: lab.ShortBudgets})
		flaky, image := n.NewImage("flaky", registry.RandomLayer(1024)), n.StalledImage("ledger")
		pod := failOnce(n, flaky)
		n.Create(n.Pod("ledger", lab.Image(image.Ref)))
		n.WaitStalled(image)
		flaky.RequireLogin("", "")
		n.WaitPodEvent(pod, "StepOverBudget", "PullQueue", "is queued behind the pull for pod ledger")
		requireStaleStatus(t, n, pod)
		image.Lift()
		n.WaitRunning(pod)
	})

	t.Run("under way, in a snapshot", func(t *testing.T) {
		t.Parallel()
		n := lab.SharedWithoutCrilens(t)
		image := n.StalledImage("flaky")
		pod := failOnce(n, image)
		image.RequireLogin("", "")
		n.WaitStalled(image)
		n.WaitExplain(pod, "the retry's progress", func(e lab.Explanation) bool {
			return e.Step == "PullImage" && e.Progress.Done == 4*mebibyte
		})
		requireStaleStatus(t, n, pod)
		image.Lift()
		n.WaitRunning(pod)
	})
}

func TestStalledPullsInASnapshot(t *testing.T) {
	t.Parallel()
	n := lab.SharedWithoutCrilens(t)
	first, second, third := n.StalledImage("first"), n.StalledImage("second"), n.StalledImage("third")
	hooked := n.Create(n.Pod("hooked", hookThenPull(third)))
	starting := n.Create(n.Pod("starting", lab.Image(first.Ref)))
	deleted := n.Create(n.Pod("deleted", lab.Image(second.Ref), lab.Grace(2)))
	n.WaitStalled(second)
	n.Delete(deleted)
	n.Throughout((2+10+3)*time.Second, "the deleted pod stays Terminating", func() error {
		_, err := n.Client.CoreV1().Pods(n.Namespace).Get(t.Context(), deleted.Name, metav1.GetOptions{})
		return err
	})
	for pod, image := range map[*corev1.Pod]*registry.Image{starting: first, deleted: second} {
		got := n.WaitCause(pod, "pull-stalled")
		if got.Source != n.Source() || got.Step != "PullImage" || !strings.Contains(got.Cause.Summary, image.Ref+" has stood at "+halfStored) ||
			strings.Contains(got.Cause.Summary, "deletion") != (pod == deleted) {
			t.Errorf("%s: %+v", pod.Name, got)
		}
	}
	waitPullAfterTheHook(n, hooked, third)
	first.Lift()
	second.Lift()
	n.WaitRunning(starting)
	n.WaitGone(deleted)
}

// The kubelet pulls two images at once here, so the third pod's is queued.
func TestPullOfAnImageVolume(t *testing.T) {
	t.Parallel()
	for name, snapshot := range map[string]bool{"proxy": false, "snapshot": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := lab.Start(t, lab.Options{
				Config: lab.ShortBudgets, WithoutCrilens: snapshot, ParallelPulls: true,
				Kubelet: "{featureGates: {ImageVolume: true}, maxParallelImagePulls: 2}", APIServer: "--feature-gates=ImageVolume=true",
			})
			app := n.NewImage("app", registry.RandomLayer(1024))
			create := func(name string, volume *registry.Image) *corev1.Pod {
				return n.Create(n.Pod(name, lab.Image(app.Ref), lab.Volume("model", corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: volume.Ref}})))
			}
			for _, name := range []string{"first", "second"} {
				model := n.StalledImage(name)
				n.WaitExplain(create(name, model), "its volume's download", func(e lab.Explanation) bool {
					return e.Step == "PullImage" && e.Progress.Done == 4*mebibyte && strings.Contains(e.Cause.Summary, model.Ref)
				})
			}
			model := n.NewImage("third", registry.RandomLayer(1024))
			if got := n.WaitCause(create("third", model), "pull-queued"); !strings.Contains(got.Cause.Summary, model.Ref+" is queued behind 2 other pulls") {
				t.Errorf("the queued pod: %+v", got)
			}
		})
	}
}

func TestStalledPullOutlastsReloads(t *testing.T) {
	t.Parallel()
	n := installedNode(t, pullEnforcing)
	image := n.StalledImage("app")
	pod := n.Create(n.Pod("web", lab.Image(image.Ref)))
	n.WaitCause(pod, "pull-stalled")
	for i := range 4 {
		n.Run("crilens", "reload", "--force")
		got := n.WaitExplain(pod, "a cause", func(e lab.Explanation) bool { return e.Step == "PullImage" && e.Cause.Code != "" })
		if got.Cause.Code != "pull-stalled" || got.Progress.Done != 4*mebibyte {
			t.Errorf("after reload %d: %+v", i+1, got)
		}
	}
	requireOneSlowStep(t, n, pod, "PullImage")
	n.Kubectl("label", "pod", pod.Name, "cut=stalled")
	n.WaitPodEvent(pod, "DeadlineEnforced", "pullStall")
	image.Lift()
	n.WaitRunning(pod)
	waitSlowStep(t, n, pod, "pull-stalled", hasEnded)
	requireOneSlowStep(t, n, pod, "PullImage")
}

// A namespace that is being deleted takes no new events.
func TestStalledPullInADeletedNamespace(t *testing.T) {
	t.Parallel()
	n := lab.Shared(t)
	image := n.StalledImage("app")
	pod := n.Create(n.Pod("web", lab.Image(image.Ref)))
	n.WaitStalled(image)
	if err := n.Client.CoreV1().Namespaces().Delete(t.Context(), n.Namespace, metav1.DeleteOptions{}); err != nil {
		t.Fatal(err)
	}
	n.Delete(pod) // as the namespace controller would

	n.WaitNodeEvent("StepOverBudget", n.Namespace+"/web", "has stood at 4.0 MiB", "deletion")
	n.WaitCause(pod, "pull-stalled")
	image.Lift()
	n.WaitGone(pod)
}

func TestParallelPullsReportTheirOwnBytes(t *testing.T) {
	t.Parallel()
	n := lab.Shared(t)
	type pull struct {
		pod    *corev1.Pod
		image  *registry.Image
		layers int
	}
	var pulls []pull
	for name, layers := range map[string][]registry.Layer{
		"one-layer":  {registry.RandomLayer(40 * mebibyte)},
		"two-layers": {registry.RandomLayer(30 * mebibyte), registry.RandomLayer(30 * mebibyte)},
	} {
		image := n.NewImage(name, layers...)
		image.Throttle(len(layers) * mebibyte / 2)
		image.StallAfter(image.Size * 3 / 4) // it must not end before a slow test has looked
		pulls = append(pulls, pull{n.Create(n.Pod(name, lab.Image(image.Ref))), image, len(layers)})
	}
	silent := n.NewImage("silent", registry.RandomLayer(1024))
	silent.StallResolving()
	resolving := n.Create(n.Pod("silent", lab.Image(silent.Ref)))
	n.WaitExplain(resolving, "resolving", func(e lab.Explanation) bool { return e.Progress.Phase == "resolving" })

	for _, p := range pulls {
		n.WaitExplain(p.pod, "a rate", func(e lab.Explanation) bool { return e.Progress.Done >= 4*mebibyte && e.Progress.ETASeconds > 0 })
		before := float64(p.image.Sent())
		got := n.Explain(p.pod)
		after := float64(p.image.Sent())
		off := max(before-got.Progress.Done, got.Progress.Done-after, 0)
		t.Logf("%s: %.2f MiB from the %.2f to %.2f MiB sent: %s", p.pod.Name, off/mebibyte, before/mebibyte, after/mebibyte, got.Cause.Summary)
		if off > float64(p.layers+1)*mebibyte || got.Progress.Total != float64(p.image.Size-n.Busybox.Size()) {
			t.Errorf("%s: %+v", p.pod.Name, got.Progress)
		}
		left := (got.Progress.Total - after) / float64(p.layers*mebibyte/2)
		if got.Cause.Code != "pull-slow" || got.Progress.Phase != "downloading" || math.Abs(math.Log2(got.Progress.ETASeconds/left)) > 1 {
			t.Errorf("%s has %.0fs left: %+v", p.pod.Name, left, got)
		}
	}
	for _, p := range pulls {
		n.WaitPodEvent(p.pod, "StepOverBudget", "downloading image "+p.image.Ref)
		p.image.Lift()
		n.WaitRunning(p.pod)
		if queued := n.PodEvents(p.pod).Mentioning("queued"); len(queued) > 0 {
			t.Errorf("nothing was queued, yet:\n%s", queued)
		}
	}
	n.WaitCause(resolving, "pull-stalled")
	silent.Lift()
	n.WaitRunning(resolving)
}

const (
	pullStall     = 3 * time.Second
	pullEnforcing = lab.ShortBudgets + `overrides:
  - match: {labels: {cut: stalled}}
    enforce: {pullStall: 3s}
  - match: {labels: {cut: deleted}}
    enforce: {cancelOnDelete: true}
`
)

// The cases take turns, since the node pulls one image at a time and a download anywhere on it puts off pullStall.
func TestPullsAreCutOnlyWhenTheyShouldBe(t *testing.T) {
	t.Parallel()
	node := lab.Start(t, lab.Options{Config: pullEnforcing})
	completes := func(t *testing.T, n *lab.Node, pod *corev1.Pod, atLeast time.Duration) {
		t.Helper()
		n.WaitRunning(pod)
		var pulls []lab.Step
		for _, step := range n.Explain(pod).Timeline {
			if step.Step == "PullImage" {
				pulls = append(pulls, step)
			}
		}
		if len(pulls) != 1 || pulls[0].Outcome != "ok" || pulls[0].Seconds < atLeast.Seconds() {
			t.Errorf("want one pull that completes after at least %s, got %+v", atLeast, pulls)
		}
	}

	t.Run("deleted", func(t *testing.T) {
		n := node.For(t)
		image := n.StalledImage("app")
		pod := n.Create(n.Pod("stuck", lab.Image(image.Ref), lab.Label("cut", "deleted"), lab.Grace(2)))
		n.WaitStalled(image)
		queued := n.Create(n.Pod("queued", lab.Image(n.NewImage("next", registry.RandomLayer(1024)).Ref)))
		n.WaitCause(queued, "pull-queued")
		deleted := time.Now()
		n.Delete(pod)
		n.WaitGone(pod)
		if took := time.Since(deleted); took > (2+10)*time.Second {
			t.Errorf("with a grace period of 2s it was gone after %s", took)
		} else {
			t.Logf("gone after %s", took)
		}
		n.WaitRunning(queued)
	})

	t.Run("slow", func(t *testing.T) {
		n := node.For(t)
		image := n.NewImage("app", registry.RandomLayer(32*mebibyte))
		image.Throttle(2 * mebibyte)
		completes(t, n, n.Create(n.Pod("web", lab.Image(image.Ref), lab.Label("cut", "stalled"))), 5*pullStall)
	})

	t.Run("long unpack", func(t *testing.T) {
		n := node.For(t)
		image := n.StalledImage("app")
		pod := n.Create(n.Pod("web", lab.Image(image.Ref)))
		// The file of the download is the one that containerd opens again to unpack it.
		var download string
		n.Eventually("the layer is half stored", func() error {
			download = strings.TrimSpace(n.Try("find", n.Folders.ContainerdRoot, "-path", "*/ingest/*/data", "-size", "+1M").Stdout)
			if download == "" {
				return os.ErrNotExist
			}
			return nil
		})
		unpack := n.HoldAt(lab.Containerd, download)
		image.Lift()
		unpacking := func(e lab.Explanation) bool { return e.Cause.Code == "pull-slow" && e.Progress.Phase == "unpacking" }
		n.WaitExplain(pod, "unpacking", unpacking)
		n.Kubectl("label", "pod", pod.Name, "cut=stalled")
		labelled := time.Now()
		n.WaitExplain(pod, "a long unpack", func(e lab.Explanation) bool { return unpacking(e) && time.Since(labelled) > 3*pullStall })
		unpack.Lift()
		completes(t, n, pod, 3*pullStall)
	})

	t.Run("download slot", func(t *testing.T) {
		n := node.For(t)
		hog := n.NewImage("hog", registry.RandomLayer(8*mebibyte), registry.RandomLayer(8*mebibyte), registry.RandomLayer(8*mebibyte))
		hog.Throttle(4 * mebibyte)
		hog.StallAfter(9 * mebibyte)
		ctx, cancel := context.WithCancel(t.Context())
		pulled := make(chan struct{})
		go func() {
			defer close(pulled)
			// Past the kubelet, whose queue would keep the pod's pull from reaching containerd.
			_, _ = n.CRI.PullImage(ctx, &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: hog.Ref}})
		}()
		defer func() { cancel(); <-pulled }()
		n.WaitStalled(hog)

		pod := n.Create(n.Pod("web", lab.Image(n.NewImage("app", registry.RandomLayer(mebibyte)).Ref), lab.Label("cut", "stalled")))
		n.WaitExplain(pod, "a long wait for a slot", func(e lab.Explanation) bool {
			return e.Step == "PullImage" && e.Cause.Code == "pull-queued" && time.Since(e.Since) > 3*pullStall
		})
		hog.Lift()
		completes(t, n, pod, 3*pullStall)
	})

	t.Run("stalled", func(t *testing.T) {
		n := node.For(t)
		image := n.StalledImage("app")
		pod := n.Create(n.Pod("web", lab.Image(image.Ref), lab.Label("cut", "stalled")))
		n.WaitPodEvent(pod, "DeadlineEnforced", "pullStall")
		n.WaitPodEvent(pod, "Failed", "crilens", halfStored)
		image.Lift()
		n.WaitRunning(pod)
	})

	t.Run("sandbox image", func(t *testing.T) {
		n := node.For(t)
		pause := n.ReplacePauseImage(registry.RandomLayer(8 * mebibyte))
		pause.StallAfter(4 * mebibyte)
		pod := n.Create(n.Pod("web", lab.Label("cut", "stalled")))
		n.WaitPodEvent(pod, "StepOverBudget", "RunPodSandbox", "sandbox (pause) image", halfStored)
		pause.Lift()
		n.WaitRunning(pod)
		if cut := n.PodEvents(pod).Reason("DeadlineEnforced"); len(cut) > 0 {
			t.Errorf("pullStall is for PullImage, yet:\n%s", cut)
		}
	})
}

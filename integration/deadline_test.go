package integration

import (
	"errors"
	"path"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	deadline = 6 * time.Second
	// Each pod has a deadline on its hung step alone, so that a loaded machine gets no other step cut.
	enforcing = lab.ShortBudgets + `overrides:
  - {match: {labels: {cut: RunPodSandbox}}, enforce: {deadlines: {RunPodSandbox: 6s}}}
  - {match: {labels: {cut: CreateContainer}}, enforce: {deadlines: {CreateContainer: 6s}}}
  - {match: {labels: {cut: StartContainer}}, enforce: {deadlines: {StartContainer: 6s}}}
  - {match: {labels: {cut: PostStartHook}}, enforce: {deadlines: {PostStartHook: 6s}}}
  - {match: {labels: {cut: StopContainer}}, enforce: {deadlines: {StopContainer: 6s}}}
  - {match: {labels: {cut: StopPodSandbox}}, enforce: {deadlines: {StopPodSandbox: 6s}}}
  - {match: {labels: {cut: RemoveContainer}}, enforce: {deadlines: {RemoveContainer: 6s}}}
  - {match: {labels: {cut: RemovePodSandbox}}, enforce: {deadlines: {RemovePodSandbox: 6s}}}
  - {match: {labels: {cut: PullImage}}, enforce: {deadlines: {PullImage: 6s}}}
  - {match: {labels: {cut: deleted}}, enforce: {cancelOnDelete: true}}
  - {match: {labels: {cut: pretend}}, enforce: {reportOnly: true, deadlines: {RunPodSandbox: 6s}}}
`
)

// Its node is favoured: each fault must strike well within its deadline, and these pods start all at once.
func TestDeadlines(t *testing.T) {
	t.Parallel()
	node := lab.Start(t, lab.Options{Config: enforcing, Favoured: true})
	for name, test := range map[string]func(*testing.T, *lab.Node){
		"CNI plugin":           cutCNIPlugin,
		"CNI plugin's child":   cutCNIPluginWhoseChildSurvives,
		"CNI plugin's DEL":     cutStopPodSandbox,
		"PullImage":            cutPullImage,
		"CreateContainer":      cutCreateContainer,
		"StartContainer":       cutStartContainer,
		"postStart hook":       cutPostStartHook,
		"RemoveContainer":      cutRemoveContainer,
		"grace period":         cutOnlyAfterTheGracePeriod,
		"deleted pod":          cutHookOfDeletedPod,
		"preStop is left":      leavePreStopAlone,
		"reportOnly cuts none": pretendToCut,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, node.For(t))
		})
	}
}

// requireCut waits for the step to be cut, and checks that this was within 1s of when it was due.
func requireCut(t *testing.T, n *lab.Node, pod *corev1.Pod, name, cause string, due time.Duration) {
	t.Helper()
	n.WaitPodEvent(pod, "DeadlineEnforced", "crilens cut "+name, "6s", cause)
	requireCutInTime(t, n, pod, name, due)
}

func requireCutInTime(t *testing.T, n *lab.Node, pod *corev1.Pod, name string, due time.Duration) {
	t.Helper()
	n.WaitMetric(1, "crilens_calls_cut_total", "step="+name, "report_only=false")
	for _, s := range n.Explain(pod).Timeline {
		if s.Step == name && s.Outcome == "cut" {
			late := time.Duration(s.Seconds*float64(time.Second)) - due
			if t.Logf("%s was cut %s after its deadline", name, late.Round(time.Millisecond)); late < 0 || late > time.Second {
				t.Error("want it within 1s")
			}
			return
		}
	}
	t.Errorf("the timeline has no cut %s", name)
}

func cutCNIPlugin(t *testing.T, n *lab.Node) {
	pod := n.Pod("web", lab.Label("cut", "RunPodSandbox"))
	n.HangCNI(pod, lab.CNIHang{Once: true})
	n.Create(pod)
	requireCut(t, n, pod, "RunPodSandbox", "cni-hung", deadline)
	n.WaitPodEvent(pod, "FailedCreatePodSandBox", "DeadlineExceeded", "crilens cut RunPodSandbox", "6s", lab.CNIPlugin)
	n.WaitRunning(pod)
	if held := n.PodEvents(pod).Reason("CallStillHeld"); len(held) > 0 {
		t.Errorf("the runtime let go, yet:\n%s", held)
	}
}

func cutCNIPluginWhoseChildSurvives(t *testing.T, n *lab.Node) {
	pod := n.Pod("web", lab.Label("cut", "RunPodSandbox"))
	hang := n.HangCNI(pod, lab.CNIHang{ChildSurvives: true})
	n.Create(pod)
	requireCut(t, n, pod, "RunPodSandbox", "cni-hung", deadline)
	n.WaitPodEvent(pod, "CallStillHeld", "was cut", "cni-child")
	hang.Lift()
	n.WaitRunning(pod)
}

func cutStopPodSandbox(t *testing.T, n *lab.Node) {
	pod := n.RunPod("web", lab.Label("cut", "StopPodSandbox"))
	n.HangCNI(pod, lab.CNIHang{OnDel: true, Once: true})
	n.Delete(pod)
	requireCut(t, n, pod, "StopPodSandbox", "cni-hung", deadline)
	n.WaitGone(pod)
}

func cutPullImage(t *testing.T, n *lab.Node) {
	image := n.StalledImage("app")
	pod := n.Create(n.Pod("web", lab.Label("cut", "PullImage"), lab.Image(image.Ref)))
	requireCut(t, n, pod, "PullImage", halfStored, deadline)
	image.Lift()
	n.WaitRunning(pod)
}

func cutCreateContainer(t *testing.T, n *lab.Node) {
	mount := n.DeadMount()
	pod := n.Create(n.Pod("web", lab.Label("cut", "CreateContainer"), lab.HostPath("data", mount.Path)))
	requireCut(t, n, pod, "CreateContainer", "mount-blocked", deadline)
	n.WaitPodEvent(pod, "Failed", "crilens cut CreateContainer")
	n.WaitPodEvent(pod, "CallStillHeld", "mount-blocked")
	if leaks := n.PodEvents(pod).Mentioning("crilens", mount.Path); len(leaks) > 0 {
		t.Errorf("the pod's users read a host path:\n%s", leaks)
	}
	mount.Lift()
	n.WaitRunning(pod)
}

func cutStartContainer(t *testing.T, n *lab.Node) {
	pod := n.Pod("web", lab.Label("cut", "StartContainer"))
	n.HangRunc(pod, lab.RuncHang{Verb: "create", Container: lab.App, Once: true})
	n.Create(pod)
	requireCut(t, n, pod, "StartContainer", "oci-runtime-hung", deadline)
	n.WaitPodEvent(pod, "Failed", "crilens cut StartContainer")
	n.WaitRunning(pod)
}

func cutPostStartHook(t *testing.T, n *lab.Node) {
	once := lab.Exec("sh", "-c", "[ -e /scratch/tried ] && exit; touch /scratch/tried; sleep 9999")
	pod := n.Create(n.Pod("web", lab.Label("cut", "PostStartHook"), lab.PostStart(once),
		lab.Volume("scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})))
	requireCut(t, n, pod, "PostStartHook", "hook-hung", deadline)
	if restarts := n.WaitRunning(pod).Status.ContainerStatuses[0].RestartCount; restarts != 1 {
		t.Errorf("the container was restarted %d times", restarts)
	}
}

func cutOnlyAfterTheGracePeriod(t *testing.T, n *lab.Node) {
	const grace = 8
	pod := n.RunPod("web", lab.Label("cut", "StopContainer"), lab.Grace(grace))
	frozen := n.FreezeCgroup(pod)
	if !hasCgroupV1(n) {
		frozen.Lift() // SIGKILL works there, frozen or not
		frozen = n.HangRunc(pod, lab.RuncHang{Verb: "kill", Container: lab.App})
	}
	n.Delete(pod)
	requireCut(t, n, pod, "StopContainer", "beyond the grace period of 8s", grace*time.Second+deadline)
	frozen.Lift()
	n.WaitGone(pod)
}

func cutRemoveContainer(t *testing.T, n *lab.Node) {
	pod := n.RunPod("web", lab.Label("cut", "RemoveContainer"))
	cutRemoval(t, n, pod, "RemoveContainer", "containers/"+n.WaitContainer(pod, lab.App))
}

// It is apart from TestDeadlines, beside which nothing runs, as it waits up to a minute for the kubelet.
func TestDeadlineOfRemovePodSandbox(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: enforcing})
	pod := n.RunPod("web", lab.Label("cut", "RemovePodSandbox"))
	cutRemoval(t, n, pod, "RemovePodSandbox", "sandboxes/"+n.Sandboxes(pod)[0].Id)
}

// cutRemoval holds containerd while it deletes one of its folders for the pod.
func cutRemoval(t *testing.T, n *lab.Node, pod *corev1.Pod, name, folder string) {
	t.Helper()
	held := path.Join(n.Folders.ContainerdRoot, "io.containerd.grpc.v1.cri", folder, "held")
	n.Mkdir(held + "/content")
	hold := n.HoldAt(lab.Containerd, held)
	n.Delete(pod)
	hold.WaitHit() // the kubelet collects sandboxes once a minute
	n.WaitNodeEvent("DeadlineEnforced", n.Namespace+"/web", "crilens cut "+name, "6s")
	requireCutInTime(t, n, pod, name, deadline)
	hold.Lift()
	n.Eventually("the runtime has finished the removal", func() error {
		if len(n.Containers(pod)) > 0 || name == "RemovePodSandbox" && len(n.Sandboxes(pod)) > 0 {
			return errors.New("it still lists what was to be removed")
		}
		return nil
	})
	n.WaitNodeEvent("StepFinished", n.Namespace+"/web", name)
}

func cutHookOfDeletedPod(t *testing.T, n *lab.Node) {
	const grace = 2
	hook := lab.PostStart(lab.Exec("sleep", "9999"))
	deleted := n.Create(n.Pod("deleted", lab.Label("cut", "deleted"), hook, lab.Grace(grace)))
	forced := n.Create(n.Pod("forced", lab.Label("cut", "deleted"), hook, lab.Grace(grace)))
	uncut := n.Create(n.Pod("uncut", hook, lab.Grace(grace)))
	for _, pod := range []*corev1.Pod{deleted, forced, uncut} {
		n.WaitCause(pod, "hook-hung")
	}
	began := time.Now()
	n.Delete(uncut)
	n.Delete(deleted)
	n.ForceDelete(forced)
	n.WaitGone(deleted)
	took := time.Since(began)
	if t.Logf("gone after %s", took.Round(time.Millisecond)); took > (grace+10)*time.Second {
		t.Errorf("want it within its grace period of %ds, and 10s", grace)
	}
	n.WaitPodEvent(deleted, "DeadlineEnforced", "cancelOnDelete")
	n.WaitExplain(forced, "that it has left the node", func(e lab.Explanation) bool { return e.State == "gone" })

	time.Sleep(time.Until(began.Add((grace + 10) * time.Second)))
	if got := n.Explain(n.Get(uncut)); got.State != "stopping" {
		t.Errorf("the pod without cancelOnDelete is %s, so the other's end proves nothing", got.State)
	}
	n.ForceDelete(uncut)
	n.WaitExplain(uncut, "an orphan that its hook holds", func(e lab.Explanation) bool {
		return e.State == "orphaned" && e.Cause.Code == "hook-hung"
	})
}

func leavePreStopAlone(t *testing.T, n *lab.Node) {
	pod := n.RunPod("web", lab.Label("cut", "deleted"), lab.Grace(30),
		lab.PostStart(lab.Exec("true")), lab.PreStop(lab.Exec("sleep", "4")))
	n.Delete(pod)
	n.WaitGone(pod)
	got := n.WaitExplain(pod, "that it is gone", func(e lab.Explanation) bool { return e.State == "gone" })
	for _, s := range got.Timeline {
		if s.Step == "PreStopHook" && s.Outcome == "ok" && s.Seconds >= 4 {
			return
		}
	}
	t.Errorf("the preStop hook did not run to its end: %+v", got.Timeline)
}

func pretendToCut(t *testing.T, n *lab.Node) {
	pod := n.Pod("web", lab.Label("cut", "pretend"))
	hang := n.HangCNI(pod, lab.CNIHang{})
	n.Create(pod)
	n.WaitPodEvent(pod, "DeadlineWouldApply", "crilens would cut RunPodSandbox", "cni-hung")
	n.WaitMetric(1, "crilens_calls_cut_total", "step=RunPodSandbox", "report_only=true")
	hang.Lift()
	n.WaitRunning(pod)
	if events := n.PodEvents(pod); len(hang.Hits()) != 1 || strings.Contains(events.String(), "FailedCreatePodSandBox") {
		t.Errorf("the call did not go on undisturbed:\n%s", events)
	}
}

package diagnose

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestVolumeCauses(t *testing.T) {
	const path = "/var/lib/kubelet/pods/1/volumes/x"
	data := evidence.Volume{Name: "data", Kind: evidence.ClaimVolume, Source: "data-0", State: evidence.VolumeMounted, Path: path}
	for summary, tc := range map[string]struct {
		kind    Kind
		volumes evidence.Volumes
		step    step.Name
		advice  string
	}{
		"the kubelet is applying fsGroup 2000 to every file of volume data (claim data-0): about 40% done, 1m30s left": {
			only("volume-ownership")[0], evidence.Volumes{Walks: []evidence.OwnershipWalk{{Share: 0.9, Left: time.Second}, {Volume: data, Group: 2000, Share: 0.4, Left: 90 * time.Second}}},
			step.VolumeSetup, "fsGroupChangePolicy: OnRootMismatch"},
		"volume tls (Secret web-tls) is not mounted yet, and the kubelet waits for 1 more": {
			only("volume-not-ready")[0], evidence.Volumes{Unready: []evidence.Volume{{Name: "tls", Kind: evidence.SecretVolume, Source: "web-tls", State: evidence.VolumeAbsent, Path: path}, data}},
			step.VolumeSetup, "Secret web-tls exists"},
		"volume data (claim data-0) is still mounted": {only("volume-not-released")[0], evidence.Volumes{Unreleased: []evidence.Volume{data}, SomeRemoved: true}, step.VolumeTeardown, "storage"},
		"volume tmp (emptyDir) is still being emptied": {
			only("volume-not-released")[0], evidence.Volumes{Unreleased: []evidence.Volume{{Name: "tmp", Kind: evidence.EmptyDirVolume, State: evidence.VolumeEmptying, Path: path}}}, step.VolumeTeardown, "wait"},
	} {
		c, _ := tc.kind.Prove(evidence.Snapshot{Node: &evidence.Node{}, Volumes: tc.volumes})
		if c.Summary != summary || c.Step != tc.step || !strings.Contains(c.Advice, tc.advice) || strings.Contains(c.Advice, path) {
			t.Errorf("got %q in %s, with the advice %q\nwant %q", c.Summary, c.Step, c.Advice, summary)
		}
		if _, ok := tc.kind.Prove(evidence.Snapshot{Node: &evidence.Node{}}); ok {
			t.Errorf("%s is claimed with no evidence", tc.kind.Code)
		}
	}
}

func expectVolumes(t *testing.T, volumes []evidence.Volume, want string) {
	t.Helper()
	var names []string
	for _, v := range volumes {
		names = append(names, v.Name)
	}
	if got := strings.Join(names, " "); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestMostCertainUnreadyVolumeComesFirst(t *testing.T) {
	seen := []evidence.Volume{
		{Name: "claim", Kind: evidence.ClaimVolume, State: evidence.VolumeAbsent},
		{Name: "slow", State: evidence.VolumeSilent, Silent: silentAfter - 1},
		{Name: "dead", State: evidence.VolumeSilent, Silent: silentAfter},
		{Name: "tls", Kind: evidence.SecretVolume, State: evidence.VolumeAbsent},
	}
	expectVolumes(t, unready(evidence.Volumes{Unready: seen}), "dead tls")
	expectVolumes(t, unready(evidence.Volumes{Unready: seen[:3]}), "dead claim")
}

func TestWhichVolumesHoldUpADeletion(t *testing.T) {
	s := evidence.Snapshot{Volumes: evidence.Volumes{Unreleased: []evidence.Volume{
		{Name: "tls", State: evidence.VolumeUnmounted}, {Name: "tmp", State: evidence.VolumeEmptying}, {Name: "data", State: evidence.VolumeMounted},
	}}}
	s.Hidden = step.With(step.Lifecycle)
	expectVolumes(t, unreleased(s), "data tmp tls")
	s.API = &corev1.Pod{}
	expectVolumes(t, unreleased(s), "")
	s.API.Status.Phase = corev1.PodFailed
	expectVolumes(t, unreleased(s), "data tmp tls")
	s.API.Finalizers, s.API.DeletionGracePeriodSeconds = []string{"example.com/hold"}, new(int64(0))
	expectVolumes(t, unreleased(s), "data tmp")
}

// While a driver does not release the pod's resource claim, the kubelet touches no volume.
func TestNoVolumeIsBlamedBeforeTheKubeletUnmounts(t *testing.T) {
	for name, pod := range map[string]*corev1.Pod{"deleted": {Status: corev1.PodStatus{Phase: corev1.PodRunning}}, "not in the API": nil} {
		s := evidence.Snapshot{Subject: evidence.Subject{API: pod, Deleting: true, Step: step.VolumeTeardown}, Node: &evidence.Node{}}
		s.Volumes.Unreleased = []evidence.Volume{{Name: "kube-api-access", Kind: evidence.ProjectedVolume, State: evidence.VolumeMounted}}
		if got := Explain(s); got.Code != Unknown {
			t.Errorf("%s: %s: %s", name, got.Code, got.Summary)
		}
		s.Volumes.SomeRemoved = true
		if got := Explain(s); got.Code != "volume-not-released" {
			t.Errorf("%s, with another volume gone: %s: %s", name, got.Code, got.Summary)
		}
	}
}

func TestWhatHoldsABusyMountIsNamed(t *testing.T) {
	holders := []evidence.ProcessRef{{PID: 1732, Name: "gofer"}}
	stop := inCall(step.StopContainer, func(s *evidence.Snapshot) {
		s.Busy = evidence.Busy{Path: "/run/rootfs", Holders: holders}
		s.Host.Shims = []evidence.Shim{{Unanswered: "State", Silent: 2 * time.Second}} // it is retrying the unmount
		s.Work = []evidence.Goroutine{{Role: evidence.AsRuntime, Wait: "select", Still: time.Minute, Frames: []evidence.Frame{
			{Function: "containerd.io/server.(*criService).waitContainerStop"}, {Function: "containerd.io/server.(*criService).StopContainer"},
		}}}
	})
	teardown := inWait(step.VolumeTeardown, func(s *evidence.Snapshot) {
		s.Deleting, s.Busy = true, evidence.Busy{Path: "/pods/tls", Copy: "/merged/pods/tls", Holders: holders}
		s.Volumes = evidence.Volumes{SomeRemoved: true, Unreleased: []evidence.Volume{{Name: "tls", Path: "/pods/tls", State: evidence.VolumeUnmounted}}}
	})
	for code, c := range map[Code]struct {
		seen         evidence.Snapshot
		shows, never string
	}{"runtime-blocked": {stop, "gofer (1732)", "restart"}, "volume-not-released": {teardown, "/merged/pods/tls", "still mounted"}} {
		got := Explain(c.seen)
		if got.Code != code || !strings.Contains(got.Evidence[0].Text, c.shows) || !strings.Contains(got.Command, "1732") ||
			strings.Contains(got.Summary+got.OperatorAdvice, c.never) || strings.ContainsAny(got.Summary+got.Advice, "/7") {
			t.Errorf("want %s, got %+v", code, got)
		}
	}
}

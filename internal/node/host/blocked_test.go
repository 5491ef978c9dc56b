package host

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestBlockedThreadGoesOnlyToThePodThatNeedsItsFile(t *testing.T) {
	asleepOn := func(tid int, file string) evidence.Thread {
		return evidence.Thread{TID: tid, File: file, Asleep: time.Minute, Mount: evidence.Mount{Remote: true}}
	}
	index := indexBlocked(
		evidence.Process{Role: evidence.AsRuntime, Threads: []evidence.Thread{asleepOn(1, "/mnt/dead")}},
		evidence.Process{Role: evidence.AsKubelet, Threads: []evidence.Thread{asleepOn(2, "/k/pods/owner/volumes/kubernetes.io~nfs/share/x")}},
	)
	mounting := func(hostPath, container string) evidence.Subject {
		return evidence.Subject{Pod: evidence.PodRef{UID: "u"}, Container: container, API: &corev1.Pod{Spec: corev1.PodSpec{
			Volumes:    []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: hostPath}}}},
			Containers: []corev1.Container{{Name: "app", VolumeMounts: []corev1.VolumeMount{{Name: "data"}}}, {Name: "other"}},
		}}}
	}
	starting := &evidence.RuntimePod{Sandboxes: []evidence.Sandbox{{ID: "s", Ready: true}}}
	running := &evidence.RuntimePod{Sandboxes: starting.Sandboxes, Containers: []evidence.Container{{Name: "app", State: evidence.Running}}}
	for name, c := range map[string]struct {
		subject evidence.Subject
		held    *evidence.RuntimePod
		volume  string
	}{
		"the path itself":           {mounting("/mnt/dead/", "app"), starting, "data"},
		"a path through it":         {mounting("/mnt/dead/sub", "app"), starting, "data"},
		"its own folder":            {evidence.Subject{Pod: evidence.PodRef{UID: "owner"}}, nil, "share"},
		"a folder above it":         {mounting("/mnt", "app"), starting, ""},
		"a similar name":            {mounting("/mnt/dead2", "app"), starting, ""},
		"before it has a sandbox":   {mounting("/mnt/dead", "app"), nil, ""},
		"for another container":     {mounting("/mnt/dead", "other"), starting, ""},
		"after the container began": {mounting("/mnt/dead", ""), running, ""},
	} {
		found := index.of(c.subject, c.held)
		if c.volume == "" && len(found) != 0 || c.volume != "" && (len(found) != 1 || found[0].Volume != c.volume) {
			t.Errorf("%s: got %+v", name, found)
		}
	}
}

func TestBlockedThreadGoesByThePodsDirAlone(t *testing.T) {
	const own, victim = "11111111-1111-1111-1111-111111111111", "22222222-2222-2222-2222-222222222222"
	for _, file := range []string{
		"/var/log/pods/shop_web_" + own + "/app/0.log",
		"/mnt/volumes/kubelet/pods/" + own + "/volumes/kubernetes.io~nfs/share/" + victim,
	} {
		index := indexBlocked(evidence.Process{Threads: []evidence.Thread{{File: file, Asleep: time.Minute}}})
		for uid, want := range map[string]int{own: 1, victim: 0} {
			if found := index.of(evidence.Subject{Pod: evidence.PodRef{UID: uid}}, nil); len(found) != want {
				t.Errorf("%s: pod %s gets %+v", file, uid, found)
			}
		}
	}
}

func TestCopyIsGivenToAPodOnlyIfNoOtherCanOwnIt(t *testing.T) {
	born := time.Now()
	creating := func(uid string, before time.Duration) evidence.Subject {
		call := born.Add(-before)
		return evidence.Subject{Pod: evidence.PodRef{UID: uid}, Step: step.CreateContainer, Since: call, Call: call}
	}
	first := creating("a", time.Second)
	for name, c := range map[string]struct {
		other  evidence.Subject
		copies int
		want   bool
	}{
		"the other began long before": {creating("b", time.Minute), 1, true},
		"the other began after":       {creating("b", -time.Second), 1, true},
		"either could own it":         {creating("b", time.Second), 1, false},
		"each has one":                {creating("b", time.Second), 2, true},
	} {
		ins := &inspection{Collector: &Collector{walks: map[string]*walk{}}, node: &evidence.Node{}, steps: []evidence.Snapshot{{Subject: first}, {Subject: c.other}}}
		for _, id := range []string{"x", "y"}[:c.copies] {
			ins.walks["/root/containers/"+id] = &walk{born: born}
		}
		if got := ins.walkOf(first) != nil; got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

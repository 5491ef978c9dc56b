package volumes

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestClaimIsAskedAboutUntilItIsBound(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{Volumes: []corev1.Volume{
		{Name: "tls"},
		{Name: "tmp", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}},
		{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data-0"}}},
	}}}
	pod.Name = "db"
	var asked []string
	refused := errors.New("forbidden")
	p := NewClaims(fakeAPI{volumeOf: func(claim string) (evidence.PersistentVolume, error) {
		if asked = append(asked, claim); claim == "data-0" {
			return evidence.PersistentVolume{Name: "pv-1"}, nil
		}
		return evidence.PersistentVolume{}, refused
	}})
	for range 2 {
		in := evidence.Inspection{Node: &evidence.Node{}, Steps: []evidence.Snapshot{
			{Subject: evidence.Subject{API: pod, Step: step.PullImage}}, {Subject: evidence.Subject{API: pod, Step: step.VolumeSetup}},
		}}
		add, err := p.Gather(t.Context(), nil, in)
		add(&in)
		if !errors.Is(err, refused) || in.Steps[0].Claims != nil || !maps.Equal(in.Steps[1].Claims, map[string]evidence.PersistentVolume{"data": {Name: "pv-1"}}) {
			t.Errorf("got %v and %v, with %v", in.Steps[0].Claims, in.Steps[1].Claims, err)
		}
	}
	if !slices.Equal(asked, []string{"db-tmp", "data-0", "db-tmp"}) {
		t.Errorf("asked about %q", asked)
	}
}

type fakeAPI struct {
	API
	volumeOf   func(claim string) (evidence.PersistentVolume, error)
	unattached func() ([]evidence.CSIVolume, error)
}

func (f fakeAPI) VolumeOf(_ context.Context, _, claim string) (evidence.PersistentVolume, error) {
	return f.volumeOf(claim)
}

func (f fakeAPI) Unattached(context.Context) ([]evidence.CSIVolume, error) { return f.unattached() }

func TestAnOldNodeProvesNoMissingAttachment(t *testing.T) {
	disk := evidence.CSIVolume{Driver: "disk", Handle: "1"}
	var outage error
	p := NewClaims(fakeAPI{
		volumeOf: func(string) (evidence.PersistentVolume, error) {
			return evidence.PersistentVolume{Name: "pv", CSI: disk}, nil
		},
		unattached: func() ([]evidence.CSIVolume, error) { return []evidence.CSIVolume{disk}, outage },
	})
	pod := &corev1.Pod{Spec: corev1.PodSpec{Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}}}}}
	began := time.Now()
	for _, after := range []time.Duration{0, nodeGap, nodeStale} {
		node := &evidence.Node{Now: began.Add(after)}
		in := evidence.Inspection{Node: node, Steps: []evidence.Snapshot{{Node: node, Subject: evidence.Subject{API: pod, Step: step.VolumeSetup}}}}
		add, _ := p.Gather(t.Context(), nil, in)
		add(&in)
		if got := in.Steps[0].Claims["data"].Unattached; got != (after < nodeStale) {
			t.Errorf("after %s, Unattached is %t", after, got)
		}
		outage = errors.New("no answer")
	}
}

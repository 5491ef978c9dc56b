package recording

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

// hungMount is a pod whose CSI driver hangs, with s3cret wherever the evidence has text that no answer shows.
func hungMount() Recording {
	now, pod := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), evidence.PodRef{Namespace: "shop", Name: "web", UID: "uid"}
	call := func(handle string) evidence.Goroutine {
		client := evidence.Frame{Function: "k8s.io/kubernetes/pkg/volume/csi.(*csiDriverClient).NodeStageVolume", Arguments: []string{"disk", handle}}
		return evidence.Goroutine{Role: evidence.AsKubelet, Wait: "select", Still: time.Minute, Frames: []evidence.Frame{client}}
	}
	seen := evidence.Snapshot{
		Subject: evidence.Subject{Pod: pod, Step: step.VolumeSetup, Since: now.Add(-time.Hour), API: &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"s3cret-key": "s3cret-value"}},
		}},
		Volumes: evidence.Volumes{Unready: []evidence.Volume{{Name: "data", CSI: evidence.CSIVolume{Driver: "disk", Handle: "s3cret-handle"}}}},
		Node: &evidence.Node{
			Now:     now,
			Runtime: evidence.Runtime{Pods: map[string]*evidence.RuntimePod{"s3cret-uid": {Pod: evidence.PodRef{Namespace: "s3cret-tenant"}}}},
			Stacks: evidence.Stacks{Kubelet: []evidence.Goroutine{
				call("s3cret-other"), call("s3cret-handle"), {Frames: []evidence.Frame{{Function: "main.s3cret"}}},
			}},
		},
	}
	answer := view.Explanation{Header: view.Header{Time: now}, Pod: view.Pod{Ref: pod, Step: seen.Step, Cause: &view.Cause{Code: "stale"}}}
	return New(answer, answers.Basis{Evidence: &seen, Diagnosed: true})
}

func saved(t *testing.T, r Recording) (file string, content []byte) {
	t.Helper()
	file = filepath.Join(t.TempDir(), "recording.json")
	if _, err := r.Save(file); err != nil {
		t.Fatal(err)
	}
	content, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return file, content
}

func TestRecordingGivesItsAnswerAndHoldsNothingElse(t *testing.T) {
	live := hungMount()
	file, content := saved(t, live)
	loaded, err := Load(file)
	if err != nil {
		t.Fatal(err)
	}
	if got, want := loaded.Replay(true), live.Replay(true); got.Cause.Code != "csi-hung" || !reflect.DeepEqual(got, want) {
		t.Errorf("the replay is %+v, with the cause %+v; want %+v", got, got.Cause, want)
	}
	if bytes.Contains(content, []byte("s3cret")) || bytes.Contains(content, []byte("csi-hung")) {
		t.Errorf("the recording holds a secret, or its own answer: %s", content)
	}
	if !reflect.DeepEqual(live, hungMount()) {
		t.Error("the observer's evidence was changed")
	}
	if info, err := os.Stat(file); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the file is open to others: %v, %v", info, err)
	}
}

func TestBadRecordingIsRefusedWithTheReason(t *testing.T) {
	file, whole := saved(t, hungMount())
	changed := func(old, replacement string) string { return strings.Replace(string(whole), old, replacement, 1) }
	for name, c := range map[string]struct{ content, says string }{
		"empty":       {"", "is damaged, or is no recording"},
		"cut short":   {string(whole[:len(whole)/2]), "is damaged"},
		"other JSON":  {`{"schemaVersion": 1}`, "is not a recording"},
		"newer":       {`{"answer": [], "recordingVersion": 2}`, "has format version 2, and this crilens reads up to 1"},
		"oversized":   {string(whole) + strings.Repeat(" ", maxSize), "larger than the limit of 4 MiB"},
		"no node":     {changed(`"Node":`, `"Gone":`), "its evidence is incomplete"},
		"no evidence": {changed(`"evidence":{`, `"gone":{`), "its evidence is missing"},
		"control":     {changed(`"name":"`, `"name":"\u202e`), "cannot be printed"},
		"no pod":      {`{"recordingVersion": 1}`, "it names no pod"},
	} {
		if err := os.WriteFile(file, []byte(c.content), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Load(file); err == nil || !strings.Contains(err.Error(), c.says) || !strings.HasPrefix(err.Error(), file) {
			t.Errorf("%s: the error is %v, want %q", name, err, c.says)
		}
	}
	if _, err := Load("/dev/zero"); err == nil {
		t.Error("an endless file was taken")
	}
}

func TestRecordingReadsTheSameAfterAnEditorAndIsNotOverwritten(t *testing.T) {
	file, whole := saved(t, hungMount())
	if err := os.WriteFile(file, append([]byte("\ufeff"), whole...), 0o600); err != nil {
		t.Fatal(err)
	}
	r, err := Load(file)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := r.Save(file); !errors.Is(err, fs.ErrExist) {
		t.Errorf("saving over a file gives %v", err)
	}
}

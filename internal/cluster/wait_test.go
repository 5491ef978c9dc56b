package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/view"
)

func TestWaitSucceedsOnlyAtItsGoal(t *testing.T) {
	pod := func(restarts int32, running time.Duration) *corev1.Pod {
		return &corev1.Pod{
			TypeMeta: metav1.TypeMeta{Kind: "Pod", APIVersion: "v1"},
			ObjectMeta: metav1.ObjectMeta{
				Namespace: "shop", Name: "web", UID: "u", ResourceVersion: "8",
			},
			Status: corev1.PodStatus{
				Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
				ContainerStatuses: []corev1.ContainerStatus{{
					RestartCount: restarts, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(time.Now().Add(-running))}},
				}},
			},
		}
	}
	owned := pod(0, 0)
	owned.OwnerReferences = []metav1.OwnerReference{{Kind: "Rollout", Name: "web", Controller: new(true)}}
	for name, c := range map[string]struct {
		pod     *corev1.Pod
		deleted bool
		target  string
		goal    Condition
		want    string
	}{
		"a first start":            {pod(0, 0), false, "web", Ready, "is ready: <nil>"},
		"an old restart":           {pod(3, time.Hour), false, "web", Ready, "is ready: <nil>"},
		"a crash loop":             {pod(3, 0), true, "web", Ready, "does not exist: pod web was deleted"},
		"a kind without pods":      {pod(0, 0), false, "svc/web", Deleted, `no pod in namespace shop belongs to "svc/web"`},
		"the pods of a third kind": {owned, true, "rollout/web", Deleted, "has no pod left: <nil>"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			shown, state := make(chan struct{}), ""
			client := serve(t, map[string]http.HandlerFunc{"/api/v1/namespaces/shop/pods": func(w http.ResponseWriter, r *http.Request) {
				if r.FormValue("watch") == "" {
					_ = json.NewEncoder(w).Encode(corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}, Items: []corev1.Pod{*c.pod}})
					return
				}
				select {
				case <-shown:
					if c.deleted {
						_ = json.NewEncoder(w).Encode(map[string]any{"type": "DELETED", "object": c.pod})
					}
				case <-r.Context().Done():
				}
			}})
			_, err := client.Wait(t.Context(), &Wait{
				Scope: Scope{Namespace: "shop"}, Target: assess.ParseTarget(c.target), For: c.goal, Timeout: time.Minute,
				Fail: func(_ time.Time, err error) error { return err },
				Show: func(st view.ClusterStatus) error {
					if state == "" {
						close(shown)
					}
					state = st.Goals[0].State
					return nil
				},
			})
			if got := fmt.Sprintf("%s: %v", state, err); !strings.Contains(got, c.want) {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestRestartDuringAWaitCountsWhateverTheNodesClockSays(t *testing.T) {
	hourAgo := &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(time.Now().Add(-time.Hour))}
	pod := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{RestartCount: 3, State: corev1.ContainerState{Running: hourAgo}}}}}
	s, w := serve(t, nil).newSurvey(t.Context(), Scope{}), &Wait{restarts: map[string]int32{}}
	w.note(s, pod)
	w.first = sets.KeySet(s.arrived)
	if w.note(s, pod); time.Since(w.restarted) < standsAfter {
		t.Error("a restart from before the wait counts as new")
	}
	pod.Status.ContainerStatuses[0].RestartCount++
	if w.note(s, pod); time.Since(w.restarted) >= standsAfter {
		t.Error("a restart on a node whose clock is an hour behind counts as old")
	}
}

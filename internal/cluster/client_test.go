package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/view"
)

// serve returns a client of an API server that has the routes, and forbids all else.
func serve(t *testing.T, routes map[string]http.HandlerFunc) *Client {
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) })
	for pattern, handler := range routes {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			handler(w, r)
		})
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	client, err := NewClient(&rest.Config{Host: server.URL}, "crilens")
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func listOf(name, next string) corev1.PodList {
	return corev1.PodList{
		ListMeta: metav1.ListMeta{Continue: next, ResourceVersion: "7"},
		Items:    []corev1.Pod{{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}}},
	}
}

func TestStatusPagesAndOutlastsRefusals(t *testing.T) {
	client := serve(t, map[string]http.HandlerFunc{"/api/v1/pods": func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("limit") == "" {
			t.Error("the list has no limit")
		}
		page, _ := strconv.Atoi(r.FormValue("continue"))
		_ = json.NewEncoder(w).Encode(listOf(fmt.Sprint("pod-", page), []string{"1", "2", ""}[page]))
	}})
	st, err := client.Status(t.Context(), Scope{}, nil)
	if notes := strings.Join(st.Notes, "\n"); err != nil || len(st.Pods) != 3 ||
		strings.Count(notes, "the right to list events") != 1 || strings.Contains(notes, "the right to list nodes") {
		t.Errorf("%+v, %v", st, err)
	}
}

func TestWatchListsAnewOnlyWhenItsVersionHasExpired(t *testing.T) {
	var lists, watches atomic.Int32
	client := serve(t, map[string]http.HandlerFunc{"/api/v1/pods": func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.FormValue("watch") == "":
			_ = json.NewEncoder(w).Encode(listOf(fmt.Sprint("list-", lists.Add(1)), ""))
		case watches.Add(1) == 2:
			fmt.Fprint(w, `{"type": "ERROR", "object": {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "Expired", "code": 410}}`)
		}
	}})
	done := errors.New("done")
	err := client.Watch(t.Context(), Scope{}, func(st view.ClusterStatus) error {
		if st.Pods[0].Ref.Name == "list-2" && watches.Load() >= 3 {
			return done
		}
		return nil
	}, func(_ time.Time, err error) error { return err })
	if !errors.Is(err, done) || lists.Load() != 2 {
		t.Errorf("after %d lists: %v", lists.Load(), err)
	}
}

func TestDebugPodIsRemovedIfInterruptedWhileItIsCreated(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusForbidden} {
		ctx, interrupt := context.WithCancel(t.Context())
		var deletions atomic.Int32
		client := serve(t, map[string]http.HandlerFunc{
			"GET /api/v1/pods": func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") },
			"POST /api/v1/namespaces/shop/pods": func(w http.ResponseWriter, _ *http.Request) {
				interrupt()
				fmt.Fprint(w, "{}")
			},
			"DELETE /api/v1/namespaces/shop/pods/{name}": func(w http.ResponseWriter, _ *http.Request) {
				deletions.Add(1)
				w.WriteHeader(status)
				fmt.Fprint(w, "{}")
			},
		})
		_, err := client.Status(ctx, Scope{Node: "n1"}, &Debug{Image: "crilens", Namespace: "shop", Log: io.Discard})
		if left := strings.Contains(fmt.Sprint(err), "is left"); !errors.Is(err, context.Canceled) || deletions.Load() != 1 || left != (status != http.StatusOK) {
			t.Errorf("with %d deletions that got %d: %v", deletions.Load(), status, err)
		}
	}
}

func TestWatchDoesNotReviveAWarningFromItsEvents(t *testing.T) {
	const warning = "RunPodSandbox has run 30s (budget 30s): it hangs (cni-hung)"
	pod := corev1.Pod{
		TypeMeta:   metav1.TypeMeta{Kind: "Pod", APIVersion: "v1"},
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "u", ResourceVersion: "8", CreationTimestamp: metav1.Now()},
		Spec:       corev1.PodSpec{NodeName: "n1"},
	}
	shown := make(chan struct{})
	stuck := *pod.DeepCopy()
	stuck.Status.Conditions = []corev1.PodCondition{{Type: "PodStuck", Status: corev1.ConditionTrue, Message: warning, LastTransitionTime: metav1.Now()}}
	client := serve(t, map[string]http.HandlerFunc{
		"/api/v1/pods": func(w http.ResponseWriter, r *http.Request) {
			if r.FormValue("watch") == "" {
				_ = json.NewEncoder(w).Encode(corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}, Items: []corev1.Pod{stuck}})
				return
			}
			<-shown
			_ = json.NewEncoder(w).Encode(map[string]any{"type": "MODIFIED", "object": pod})
		},
		"/api/v1/namespaces/shop/events": func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(corev1.EventList{Items: []corev1.Event{{
				ObjectMeta:     metav1.ObjectMeta{Annotations: kube.Warning{Step: "RunPodSandbox", Code: "cni-hung", SetsPodStuck: true}.Annotations(corev1.EventTypeWarning)},
				InvolvedObject: corev1.ObjectReference{UID: "u"}, Source: corev1.EventSource{Component: "crilens"},
				Reason: "StepOverBudget", Message: warning, LastTimestamp: metav1.Now(),
			}}})
		},
	})
	var causes []*view.Cause
	done := errors.New("done")
	err := client.Watch(t.Context(), Scope{}, func(st view.ClusterStatus) error {
		if causes = append(causes, st.Pods[0].Cause); len(causes) == 2 {
			return done
		}
		close(shown)
		return nil
	}, func(_ time.Time, err error) error { return err })
	if !errors.Is(err, done) || causes[0] == nil || causes[1] != nil {
		t.Errorf("the causes are %+v: %v", causes, err)
	}
}

func TestWatchTellsOfAServerThatFails(t *testing.T) {
	client := serve(t, map[string]http.HandlerFunc{"/api/v1/pods": func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("watch") == "" {
			_ = json.NewEncoder(w).Encode(listOf("web", ""))
		} else if r.FormValue("labelSelector") == "app" {
			time.Sleep(frameInterval / 2)
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}})
	told := errors.New("told")
	err := client.Watch(t.Context(), Scope{Selector: "app"}, func(view.ClusterStatus) error { return nil }, func(time.Time, error) error { return told })
	if !errors.Is(err, told) {
		t.Error(err)
	}
}

func TestAWarnedPodIsASignOfCrilens(t *testing.T) {
	o := assess.Objects{Now: time.Now(), Nodes: map[string]assess.Node{"n1": {}}}
	waiting := &corev1.Pod{Spec: corev1.PodSpec{NodeName: "n1"}}
	stuck := waiting.DeepCopy()
	stuck.Status.Conditions = []corev1.PodCondition{{Type: kube.PodStuck, Status: corev1.ConditionTrue, Reason: "CNIHung"}}
	s := &survey{Objects: o, Client: serve(t, nil)}
	if notes := s.status(t.Context(), []view.ClusterPod{o.Pod(waiting)}).Notes; !strings.Contains(fmt.Sprint(notes), "no sign of crilens") {
		t.Errorf("without a warning: %q", notes)
	}
	if notes := s.status(t.Context(), []view.ClusterPod{o.Pod(waiting), o.Pod(stuck)}).Notes; notes != nil {
		t.Errorf("with one: %q", notes)
	}
}

func TestRequestsDoNotGrowWithTheStuckPods(t *testing.T) {
	requests := func(stuck int) int32 {
		var count atomic.Int32
		list := corev1.PodList{}
		for i := range stuck {
			pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: fmt.Sprint("team-", i), Name: "db", UID: types.UID(fmt.Sprint(i))}}
			pod.Status.Phase, pod.Spec.Volumes = corev1.PodPending, []corev1.Volume{{VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}}}
			list.Items = append(list.Items, pod)
		}
		client := serve(t, map[string]http.HandlerFunc{
			"/api/v1/pods": func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(list) },
			"/apis/":       func(w http.ResponseWriter, _ *http.Request) { count.Add(1); w.WriteHeader(http.StatusForbidden) },
			"/api/v1/":     func(w http.ResponseWriter, _ *http.Request) { count.Add(1); w.WriteHeader(http.StatusForbidden) },
			"/apis/authorization.k8s.io/": func(w http.ResponseWriter, _ *http.Request) {
				count.Add(1)
				fmt.Fprint(w, `{"kind": "SelfSubjectAccessReview", "apiVersion": "authorization.k8s.io/v1", "status": {"allowed": false}}`)
			},
		})
		st, err := client.Status(t.Context(), Scope{}, nil)
		if err != nil || len(st.Pods) != stuck || st.Causes[0].Command != "" || !strings.HasSuffix(st.Causes[0].Advice, "(that takes the right to get pods)") {
			t.Fatalf("%+v, %v", st.Causes, err)
		}
		return count.Load()
	}
	if few, many := requests(2), requests(200); few != many {
		t.Errorf("2 pods take %d requests, and 200 take %d", few, many)
	}
}

package kube

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestARepeatedWarningPatchesItsAnnotation(t *testing.T) {
	patches := make(chan corev1.Event, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		stored := corev1.Event{Type: corev1.EventTypeWarning, Source: corev1.EventSource{Component: Component}}
		if err := json.NewDecoder(r.Body).Decode(&stored); err != nil || r.Method != http.MethodPatch {
			t.Errorf("%s: %v", r.Method, err)
		}
		patches <- stored
	}))
	defer server.Close()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(kubeconfig, fmt.Appendf(nil, `{"current-context": "test", "contexts": [{"name": "test", "context": {"cluster": "test"}}],
		"clusters": [{"name": "test", "cluster": {"server": %q}}]}`, server.URL), 0o600); err != nil {
		t.Fatal(err)
	}
	client, err := Connect(Identity{Kubeconfig: kubeconfig, Node: "n1"})
	if err != nil {
		t.Fatal(err)
	}
	event := &corev1.Event{Count: 2}
	event.Namespace, event.Name, event.Annotations = "shop", "web", Warning{Summary: "it still hangs"}.Annotations(corev1.EventTypeWarning)
	if err := client.WriteEvent(t.Context(), event); err != nil {
		t.Fatal(err)
	}
	if w, ok := WarningOf(new(<-patches)); !ok || w.Summary != "it still hangs" {
		t.Errorf("the patch has %+v", w)
	}
}

package install

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/node/kubelet"
)

// FuzzRedirectConfig checks that an edit of the kubelet's config file sets the endpoint and changes nothing else, or is
// refused: the kubelet does not start on a broken file.
func FuzzRedirectConfig(f *testing.F) {
	for _, seed := range []string{
		"kind: KubeletConfiguration\ncontainerRuntimeEndpoint: \"unix:///a.sock\" # ours\nmaxPods: 110\n",
		"kind: K\r\ncontainerRuntimeEndpoint:\r\n  unix:///a.sock\r\n",
		`{"kind": "K", "containerRuntimeEndpoint": ""}`,
		`{"kind": "K", "containerRuntimeEndpoint": null}`,
		"kind: K\ncontainerRuntimeEndpoint: >-\n  unix:///a.sock\n",
		"kind: K\ncontainerRuntimeEndpoint : /a.sock\n",
		"kind: K\ncontainerRuntimeEndpoint: &socket /a.sock\nimageServiceEndpoint: *socket\n",
		"  kind: K\n  maxPods: 110\n",
		"kind: K\n---\n",
		"{}",
	} {
		f.Add(seed)
	}
	path := filepath.Join(f.TempDir(), "config.yaml")
	f.Fuzz(func(t *testing.T, text string) {
		must(t, os.WriteFile(path, []byte(text), 0o600))
		l := &layout{Settings: kubelet.ReadSettings([]string{"--config", path}, "/"), service: &kubelet.Service{}}
		var want, got map[string]any
		if l.ConfigErr != nil || yaml.Unmarshal([]byte(text), &want) != nil {
			return
		}
		d := drafts{}
		if l.redirect(d, runtimeEndpoint, l.RuntimeFrom, "/link.sock") != nil {
			return
		}
		err := yaml.Unmarshal([]byte(d.read(path)), &got)
		endpoint := got[runtimeEndpoint.key]
		delete(want, runtimeEndpoint.key)
		delete(got, runtimeEndpoint.key)
		if err != nil || endpoint != "unix:///link.sock" || len(want)+len(got) > 0 && !reflect.DeepEqual(got, want) {
			t.Errorf("%q became %q: %v", text, d.read(path), err)
		}
	})
}

// FuzzSetFlag checks that a second install finds nothing to change in a file of flags.
func FuzzSetFlag(f *testing.F) {
	f.Add(`ARGS="--container-runtime-endpoint=unix:///a.sock --v=2"` + "\n# --container-runtime-endpoint=/b\n")
	f.Add("ExecStart=kubelet --container_runtime_endpoint \\\n  '/a.sock'")
	f.Fuzz(func(t *testing.T, text string) {
		const url = "unix:///link.sock"
		once := runtimeEndpoint.setFlag(text, url)
		if twice := runtimeEndpoint.setFlag(once, url); twice != once || strings.Count(once, "\n") != strings.Count(text, "\n") {
			t.Errorf("it became %q, and then %q", once, twice)
		}
	})
}

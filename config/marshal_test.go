package config

import (
	"reflect"
	"strings"
	"testing"
)

func TestMarshalWritesOnlyWhatAnOverrideSets(t *testing.T) {
	const want = `overrides:
  - match:
      namespaces:
        - ci-*
        - build
      runtimeHandler: kata
      labels:
        tier: batch
    budgets:
      RunPodSandbox: 1m
    enforce:
      reportOnly: false
      deadlines:
        RunPodSandbox: 3m
  - match:
      namespaces:
        - ci-7
    budgets:
      InitContainer: 1h0m0.5s
    enforce:
      deadlines:
        PostStartHook: never
      pullStall: never
`
	got := string(mustParse(t, example).Marshal())
	if !strings.HasSuffix(got, want) || !strings.Contains(got, "\nkubeconfig: \"\" # the kubelet's\n") {
		t.Errorf("got:\n%s", got)
	}
}

func TestAwkwardLabelsReadBack(t *testing.T) {
	for _, text := range []string{"<<", "~", "null", "no", "1e3", "a: b # c", `'\\`, "é😀", strings.Repeat("long ", 60) + "key"} {
		c := mustParse(t, `overrides: [{match: {labels: {"`+text+`": "`+text+`", empty: ""}}}]`)
		if again, err := Parse("marshalled", c.Marshal()); err != nil || !reflect.DeepEqual(again, c) {
			t.Errorf("%q: error %v, or another configuration, from:\n%s", text, err, c.Marshal())
		}
	}
}

func TestMarshalStopsAtTheSizeLimit(t *testing.T) {
	c := mustParse(t, `overrides: [{match: {labels: {a: `+strings.Repeat("v", maxValue)+`}}}]`)
	for range 4 * maxFileSize / maxValue {
		c.overrides = append(c.overrides, c.overrides[0])
	}
	if n := len(c.Marshal()); n <= maxFileSize || n > maxFileSize+2*maxValue {
		t.Errorf("wrote %d bytes", n)
	}
}

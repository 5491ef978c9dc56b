package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func load(t *testing.T, file string, args ...string) (*Config, error) {
	t.Helper()
	name := filepath.Join(t.TempDir(), "c.yaml")
	if err := os.WriteFile(name, []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("CRILENS_CONFIG", name)
	set := pflag.NewFlagSet("crilens", pflag.ContinueOnError)
	flags := AddFlags(set)
	if err := set.Parse(args); err != nil {
		t.Fatal(err)
	}
	return flags.Load()
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	t.Chdir("/")
	t.Setenv("CRILENS_LISTEN", "/variable")
	t.Setenv("CRILENS_RUNTIME_ENDPOINT", "unix:///variable-runtime")
	t.Setenv("CRILENS_NODE_NAME", "")
	c, err := load(t, "{listen: /file, runtimeEndpoint: /file-runtime, nodeName: File, metricsAddress: ':1'}",
		"--listen", "relative.sock", "--metrics-address=", "--otlp-endpoint", "https://tempo")
	if err != nil {
		t.Fatal(err)
	}
	got := strings.Join([]string{c.Listen, c.RuntimeEndpoint, c.NodeName, c.MetricsAddress, c.Tracing.Endpoint}, ",")
	if want := "/relative.sock,/variable-runtime,file,,https://tempo"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestErrorNamesItsSource(t *testing.T) {
	for want, args := range map[string][]string{
		"--listen: ":                          {"--listen", "tcp://x:1"},
		"listen and runtimeEndpoint are both": {"--listen", "/a", "--runtime-endpoint", "unix:///a"},
		"cannot read the configuration":       {"--config", filepath.Join(t.TempDir(), "absent")},
		"limit of 1 MiB":                      {"--config", "/dev/zero"},
	} {
		if _, err := load(t, "", args...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: error = %v, want %s", args, err, want)
		}
	}
	t.Setenv("CRILENS_METRICS_ADDRESS", "9464")
	if _, err := load(t, ""); err == nil || !strings.HasPrefix(err.Error(), "CRILENS_METRICS_ADDRESS: ") {
		t.Errorf("error = %v, want the variable's name", err)
	}
}

package tracing

import (
	"os"
	"strings"
	"testing"
)

// setEnv leaves no OTEL_* variable but these, given as NAME=VALUE without that prefix.
func setEnv(t *testing.T, variables string) {
	t.Helper()
	for _, v := range os.Environ() {
		if name, _, _ := strings.Cut(v, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
		}
	}
	for v := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(v, "=")
		t.Setenv("OTEL_"+name, value)
	}
}

func TestEnabled(t *testing.T) {
	for _, tc := range []struct {
		endpoint, env string
		want          bool
	}{
		{"", "", false},
		{"jaeger:4317", "", true},
		{"", "EXPORTER_OTLP_ENDPOINT=http://jaeger", true},
		{"", "EXPORTER_OTLP_TRACES_ENDPOINT=http://jaeger", true},
		{"", "TRACES_EXPORTER=otlp", true},
		{"jaeger:4317", "SDK_DISABLED=TRUE", false},
		{"jaeger:4317", "SDK_DISABLED=false", true},
		{"jaeger:4317", "TRACES_EXPORTER=none", false},
	} {
		setEnv(t, tc.env)
		if got := Enabled(tc.endpoint); got != tc.want {
			t.Errorf("%+v: got %t", tc, got)
		}
	}
}

func TestEndpointsAsPeopleWriteThem(t *testing.T) {
	for _, tc := range []struct {
		endpoint, protocol, env string
		want                    collector
	}{
		{"jaeger:4317", "", "", collector{"http://jaeger:4317", true}},
		{"jaeger", "", "", collector{"http://jaeger:4317", true}},
		{"[::1]:9", "", "", collector{"http://[::1]:9", true}},
		{"jaeger:4318", "", "", collector{"http://jaeger:4318/v1/traces", false}},
		{"jaeger", "http", "", collector{"http://jaeger:4318/v1/traces", false}},
		{"http://jaeger:4317/", "", "", collector{"http://jaeger:4317", true}},
		{"http://jaeger:4318/v1/traces", "", "", collector{"http://jaeger:4318/v1/traces", false}},
		{"https://tempo/otlp/", "", "", collector{"https://tempo:443/otlp/v1/traces", false}},
		{"https://tempo", "grpc", "EXPORTER_OTLP_PROTOCOL=http/protobuf", collector{"https://tempo:443", true}},
		{"tempo:4317", "", "EXPORTER_OTLP_CERTIFICATE=/ca.pem", collector{"https://tempo:4317", true}},
		{"mine:4317", "", "EXPORTER_OTLP_ENDPOINT=https://theirs", collector{"http://mine:4317", true}},
		{"", "", "EXPORTER_OTLP_ENDPOINT=http://a:1/b", collector{"http://a:1/b/v1/traces", false}},
		{"", "", "EXPORTER_OTLP_ENDPOINT=http://a:1 EXPORTER_OTLP_PROTOCOL=grpc", collector{"http://a:1", true}},
		{"", "", "EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_TRACES_ENDPOINT=http://b:1/c", collector{"http://b:1/c", false}},
	} {
		setEnv(t, tc.env)
		if got, err := findCollector(tc.endpoint, tc.protocol); err != nil || got != tc.want {
			t.Errorf("%+v: got %+v, %v", tc, got, err)
		}
	}
}

func TestBadCollector(t *testing.T) {
	setEnv(t, "")
	for _, o := range []Options{{Endpoint: "ftp://me:hunter2@x"}, {Endpoint: "x:y"}, {Endpoint: "x", Protocol: "http/json"}} {
		if _, err := New(o); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: error = %v", o, err)
		}
	}
}

package tracing

import (
	"bytes"
	"errors"
	"log/slog"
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
		setEnv(t, "TRACES_EXPORTER=none")
		if got := Enabled(tc.endpoint, "OTEL_"+tc.env, "OTEL_TRACES_EXPORTER="); got != tc.want {
			t.Errorf("%+v as an override: got %t", tc, got)
		}
	}
}

func TestRefusedKeyIsNotRepeated(t *testing.T) {
	for headers, key := range map[string]string{
		"x-team=Zq7Wm4Pv9":                    "Zq7Wm4Pv9",
		"a=b,authorization=Basic%20Zq7%2BWm4": "Zq7+Wm4",
		"x-team=Zq7Wm4Pv9,broken=%":           "Zq7Wm4Pv9",
	} {
		setEnv(t, "EXPORTER_OTLP_HEADERS="+headers)
		var log bytes.Buffer
		e := &Exporter{log: slog.New(slog.NewTextHandler(&log, nil))}
		e.record(errors.New("401: nobody has " + key))
		if got := log.String() + e.Err().Error(); strings.Contains(got, "Zq7") || !strings.Contains(got, "401: nobody has") {
			t.Errorf("%s: %s", headers, got)
		}
	}
}

func TestEndpointsAsPeopleWriteThem(t *testing.T) {
	for _, tc := range []struct {
		endpoint, protocol, env string
		want                    collector
	}{
		{"jaeger:4317", "", "", collector{url: "http://jaeger:4317", grpc: true}},
		{"jaeger", "", "", collector{url: "http://jaeger:4317", grpc: true}},
		{"[::1]:9", "", "", collector{url: "http://[::1]:9", grpc: true}},
		{"jaeger:4318", "", "", collector{url: "http://jaeger:4318/v1/traces"}},
		{"jaeger", "http", "", collector{url: "http://jaeger:4318/v1/traces"}},
		{"http://jaeger:4317/", "", "", collector{url: "http://jaeger:4317", grpc: true}},
		{"http://jaeger:4318/v1/traces", "", "", collector{url: "http://jaeger:4318/v1/traces"}},
		{"https://tempo/otlp/", "", "", collector{url: "https://tempo:443/otlp/v1/traces"}},
		{"https://tempo", "grpc", "EXPORTER_OTLP_PROTOCOL=http/protobuf", collector{url: "https://tempo:443", grpc: true}},
		{"tempo:4317", "", "EXPORTER_OTLP_CERTIFICATE=/ca.pem", collector{url: "https://tempo:4317", grpc: true}},
		{"mine:4317", "", "EXPORTER_OTLP_ENDPOINT=https://theirs", collector{url: "http://mine:4317", grpc: true}},
		{"", "", "EXPORTER_OTLP_ENDPOINT=http://a:1/b", collector{url: "http://a:1/b/v1/traces"}},
		{"", "", "EXPORTER_OTLP_ENDPOINT=http://a:1 EXPORTER_OTLP_PROTOCOL=grpc", collector{url: "http://a:1", grpc: true}},
		{"", "", "EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_TRACES_ENDPOINT=http://b:1/c", collector{url: "http://b:1/c"}},
	} {
		setEnv(t, tc.env)
		if got, err := findCollector(tc.endpoint, tc.protocol); err != nil || got != tc.want {
			t.Errorf("%+v: got %+v, %v", tc, got, err)
		}
	}
}

func TestBadCollector(t *testing.T) {
	setEnv(t, "")
	for _, o := range []Options{{Endpoint: "ftp://me:hunter2@x"}, {Endpoint: "http://me:1/hunter2@x"}, {Endpoint: "x:y"}, {Endpoint: "x", Protocol: "thrift"}} {
		if _, err := New(o); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: error = %v", o, err)
		}
	}
}

func TestQueryAndLoginAreNeitherPrintedNorDroppedInSilence(t *testing.T) {
	for _, tc := range []struct {
		endpoint, env string
		warned        bool
	}{
		{"http://127.0.0.1:1/otlp?api_key=hunter2", "", true},
		{"", "EXPORTER_OTLP_ENDPOINT=http://me:hunter2@127.0.0.1:1", true},
		{"http://127.0.0.1:1/otlp", "", false},
	} {
		setEnv(t, tc.env)
		var log bytes.Buffer
		e, err := New(Options{Endpoint: tc.endpoint, Log: slog.New(slog.NewTextHandler(&log, nil))})
		if err != nil || e.Close(t.Context()) != nil {
			t.Fatalf("%+v: %v", tc, err)
		}
		if got := log.String(); strings.Contains(got, "hunter2") || strings.Contains(got, "is not sent") != tc.warned {
			t.Errorf("%+v: the log has %q", tc, got)
		}
	}
}

package tracing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

const (
	grpcPort, httpPort = "4317", "4318"
	tracesPath         = "/v1/traces"
)

// Enabled reports whether New would export spans, given this configured endpoint, which may be empty, and any NAME=VALUE that
// overrides the environment. The SDK itself ignores the two variables that switch tracing off.
func Enabled(endpoint string, overrides ...string) bool {
	exporter := strings.ToLower(env("OTEL_TRACES_EXPORTER", overrides...))
	if strings.EqualFold(env("OTEL_SDK_DISABLED", overrides...), "true") || exporter == "none" {
		return false
	}
	return endpoint != "" || otlpEnv("ENDPOINT", overrides...) != "" || exporter == "otlp"
}

func env(name string, overrides ...string) string {
	for _, entry := range overrides {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return strings.TrimSpace(value)
		}
	}
	return strings.TrimSpace(os.Getenv(name))
}

func otlpEnv(suffix string, overrides ...string) string {
	return cmp.Or(env("OTEL_EXPORTER_OTLP_TRACES_"+suffix, overrides...), env("OTEL_EXPORTER_OTLP_"+suffix, overrides...))
}

// A collector is where spans go. The URL's scheme says whether to use TLS, for gRPC too.
type collector struct {
	url        string
	grpc, json bool
	// ignored is set if the endpoint had a login or a query, which url lacks.
	ignored bool
}

func findCollector(endpoint, protocol string) (collector, error) {
	// The specification takes this one variable's path as it is; any other URL is a base.
	exactPath := endpoint == "" && env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") != ""
	endpoint = cmp.Or(endpoint, otlpEnv("ENDPOINT"), "localhost")
	bare := !strings.Contains(endpoint, "://")
	if bare {
		scheme := "http://"
		if otlpEnv("CERTIFICATE") != "" || strings.EqualFold(otlpEnv("INSECURE"), "false") {
			scheme = "https://"
		}
		endpoint = scheme + endpoint
	}
	u, err := url.Parse(endpoint)
	// A password with a raw "/" is parsed as a port and a path.
	if err != nil || u.Hostname() == "" || strings.Contains(u.Path, "@") || u.Scheme != "http" && u.Scheme != "https" {
		// The endpoint is not repeated, since it may hold a password.
		return collector{}, errors.New("the OTLP endpoint is not HOST:PORT or an http:// or https:// URL")
	}
	c := collector{ignored: u.User != nil || u.RawQuery != ""}
	u = &url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}
	base := strings.TrimRight(u.Path, "/")

	switch protocol = cmp.Or(protocol, otlpEnv("PROTOCOL")); strings.ToLower(protocol) {
	case "grpc":
		c.grpc = true
	case "http", "http/protobuf":
	case "http/json":
		c.json = true
	case "":
		c.grpc = base == "" && (u.Port() == grpcPort || bare && u.Port() != httpPort)
	default:
		return collector{}, fmt.Errorf("the OTLP protocol %q is none of grpc, http/protobuf and http/json", protocol)
	}

	port := httpPort
	switch {
	case c.grpc:
		u.Path, port = "", grpcPort
	case exactPath && base != "":
	default:
		u.Path = strings.TrimSuffix(base, tracesPath) + tracesPath
	}
	if u.Port() == "" {
		if !bare {
			port = map[string]string{"http": "80", "https": "443"}[u.Scheme]
		}
		u.Host = net.JoinHostPort(u.Hostname(), port)
	}
	c.url = u.String()
	return c, nil
}

// dial does not wait for a connection.
func (c collector) dial(ctx context.Context) (sdk.SpanExporter, error) {
	retry := otlptracegrpc.RetryConfig{
		Enabled: true, InitialInterval: 500 * time.Millisecond, MaxInterval: 2 * time.Second, MaxElapsedTime: exportTimeout / 2,
	}
	if !c.grpc {
		encoding := otlptracehttp.EncodingProtobuf
		if c.json {
			encoding = otlptracehttp.EncodingJSON
		}
		return otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(c.url), otlptracehttp.WithEncoding(encoding), otlptracehttp.WithRetry(otlptracehttp.RetryConfig(retry)))
	}
	// By default gRPC would ignore a collector that has come back for up to two minutes.
	redial := backoff.DefaultConfig
	redial.MaxDelay = 2 * time.Second
	return otlptracegrpc.New(ctx, otlptracegrpc.WithEndpointURL(c.url), otlptracegrpc.WithRetry(retry),
		otlptracegrpc.WithDialOption(grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: exportTimeout / 2})))
}

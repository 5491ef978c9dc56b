package observer

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"pgregory.net/rapid"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/output/events"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/markdown"
	"github.com/crilens/crilens/internal/output/metrics"
	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/output/slowsteps"
	"github.com/crilens/crilens/internal/output/spans"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/relay/feed"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/proxy"
	"github.com/crilens/crilens/tracing"
)

// marker is in every word of a planted secret, so that any one of them that leaks is found.
const marker = "Zq7x"

func drawSecret(t *rapid.T) string {
	word := rapid.StringMatching(marker + `[a-zA-Z0-9]{1,12}`)
	glue := rapid.SampledFrom([]string{
		`"`, `'`, "`", `\`, `\"`, `\n`, "\n", "\r\n", "\t", " ", ": ", `": `, "\x1b[0m", "\x00", "é", "%20", "&", "=", "/", "?", "#", "@", "<", ",",
	})
	secret := word.Draw(t, "word")
	for range rapid.IntRange(0, 4).Draw(t, "more words") {
		secret += glue.Draw(t, "glue") + word.Draw(t, "word")
	}
	return secret
}

// drawEcho repeats a value in one of the ways that runtimes do.
func drawEcho(t *rapid.T, value string) string {
	inJSON, _ := json.Marshal(value)
	return rapid.SampledFrom([]string{
		value, `"` + value + `"`, strconv.Quote(value), strconv.Quote(strconv.Quote(value)), strconv.QuoteToASCII(value),
		string(inJSON), url.QueryEscape(value), strings.Join(strings.Fields(value), " "),
	}).Draw(t, "echo")
}

// plantedCall is a call with a secret in it or in its error, which ends in the reason.
type plantedCall struct {
	method  string
	request any
	failure string
}

const plantedReason = "no space left on device"

func drawPlantedCall(t *rapid.T, pod *cri.PodSandboxConfig) plantedCall {
	const runtime, images = "/runtime.v1.RuntimeService/", "/runtime.v1.ImageService/"
	secret := drawSecret(t)
	echo := drawEcho(t, secret)
	create := func(config *cri.ContainerConfig) plantedCall {
		return plantedCall{runtime + "CreateContainer", &cri.CreateContainerRequest{SandboxConfig: pod, Config: config}, "bad value " + echo}
	}
	pull := func(image string, auth *cri.AuthConfig, failure string) plantedCall {
		return plantedCall{images + "PullImage", &cri.PullImageRequest{SandboxConfig: pod, Image: &cri.ImageSpec{Image: image}, Auth: auth}, failure}
	}
	sandbox := func(failure string) plantedCall {
		return plantedCall{runtime + "RunPodSandbox", &cri.RunPodSandboxRequest{Config: pod}, failure}
	}
	inURL := func(address string) string {
		return rapid.SampledFrom([]string{address, `"` + address + `"`, strconv.Quote(address)}).Draw(t, "url")
	}
	var call plantedCall
	switch rapid.IntRange(0, 8).Draw(t, "place") {
	case 0:
		call = create(&cri.ContainerConfig{Envs: []*cri.KeyValue{{Key: "PW", Value: []byte(secret)}}})
	case 1:
		call = create(&cri.ContainerConfig{Command: []string{"app"}, Args: []string{"--pw=" + secret}})
	case 2:
		call = plantedCall{runtime + "StartContainer", &cri.StartContainerRequest{ContainerId: "c1"},
			"OCI runtime create failed: exec: " + echo + ": stat " + secret}
	case 3:
		call = plantedCall{runtime + "ExecSync", &cri.ExecSyncRequest{ContainerId: "c1", Cmd: []string{"login " + secret}},
			"OCI runtime exec failed: " + echo + " " + drawSecret(t)}
	case 4:
		call = pull("shop:1", &cri.AuthConfig{Password: secret}, "login refused for "+echo)
	case 5:
		call = pull("robot:"+secret+"@reg.example.com/shop:1", nil, "failed to parse "+echo)
	case 6:
		call = pull("shop:1", nil, "Get "+inURL("https://cdn.example.com/blob?sig="+secret))
	case 7:
		call = sandbox("cannot reach " + inURL("https://admin:"+secret+"@127.0.0.1:2379/v3?token="+drawSecret(t)))
	case 8:
		call = sandbox("rejected password=" + echo)
	}
	call.failure += ": " + plantedReason
	return call
}

// failingRelay is a real relay before a runtime that answers every call with the latest failure, or with an ID.
type failingRelay struct {
	conn    *grpc.ClientConn
	feed    *feed.Reader
	failure atomic.Value
}

func startFailingRelay(t *testing.T) *failingRelay {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "relay") // t.TempDir may not fit in a socket's address
	must(err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	var serving sync.WaitGroup
	t.Cleanup(serving.Wait)
	serve := func(name string, on func(net.Listener) error) string {
		l, err := proxy.Listen(filepath.Join(dir, name))
		must(err)
		serving.Go(func() { _ = on(l) })
		return filepath.Join(dir, name)
	}

	r := &failingRelay{}
	runtime := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error {
		if failure := r.failure.Load().(string); failure != "" {
			return status.Error(codes.Unknown, failure)
		}
		return s.SendMsg(&cri.CreateContainerResponse{ContainerId: "c1"})
	}))
	t.Cleanup(runtime.Stop)
	relay, err := proxy.New(proxy.Options{Runtime: serve("runtime", runtime.Serve)})
	must(err)
	t.Cleanup(func() { relay.Close() })
	r.conn, err = grpc.NewClient("unix://"+serve("proxy", relay.Serve), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(err)
	t.Cleanup(func() { _ = r.conn.Close() })
	conn, err := net.Dial("unix", serve("feed", relay.ServeFeed))
	must(err)
	t.Cleanup(func() { _ = conn.Close() })
	r.feed = feed.NewReader(1, conn)
	return r
}

func (r *failingRelay) call(t *rapid.T, c plantedCall) {
	r.failure.Store(c.failure)
	err := r.conn.Invoke(t.Context(), c.method, c.request, &cri.CreateContainerResponse{})
	if got := status.Convert(err).Message(); got != c.failure {
		t.Fatalf("the caller got %q, want %q", got, c.failure)
	}
}

// outputsOf runs the changes through the stages, lets the step pass its budget, and returns all that is said of it.
func outputsOf(t *rapid.T, changes []step.Change) map[string]string {
	var log, notifications, screen, exported bytes.Buffer
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(&exported, r.Body) }))
	defer collector.Close()
	exporter, err := tracing.New(tracing.Options{Endpoint: collector.URL, Protocol: "http"})
	if err != nil {
		t.Fatal(err)
	}
	recorder := events.Recorder{Options: events.Options{Log: slog.New(slog.NewTextHandler(&log, nil))}}
	p := newPipeline(config.Default(), outputs{
		metrics: metrics.New(""), spans: spans.Spans{Exporter: exporter, Node: func() string { return "node" }},
		report: func(n decide.Notification) {
			recorder.Report(n)
			fmt.Fprintln(&notifications, n.ForPod, n.ForNode, n.Overrun)
		},
	})
	dir, err := os.MkdirTemp("", "history")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	var slowLog bytes.Buffer
	writer := history.NewWriter(dir, 1<<20, slog.New(slog.DiscardHandler), func() {})
	p.slow.Outputs = slowsteps.Outputs{
		Record: writer.Add, Log: slog.New(slog.NewTextHandler(&slowLog, nil)), Header: func(time.Time) view.Header { return view.Header{} },
	}
	p.timeline.SetSources(timeline.Sources{Calls: true})
	for _, change := range changes {
		p.timeline.Apply(change)
	}
	now := time.Now()
	for _, wait := range []time.Duration{time.Second, 40 * time.Second, 5 * time.Second} {
		now = now.Add(wait)
		p.timeline.Advance(now)
		for c := range p.timeline.Clocks() {
			seen := evidence.Snapshot{Subject: p.timeline.Subject(c), Node: &evidence.Node{Now: now}}
			p.findings.Note(c, seen, diagnose.Explain(seen), now)
		}
		p.act(func(step.CallKey, string) {}, now)
	}
	ofNode, condition := p.health.Check(now)

	node, header := answers.Node{Timeline: p.timeline, Findings: p.findings, Health: p.health}, view.Header{Time: now}
	all := node.Status(header, true)
	explanation, basis, err := node.Explain(header, "shop/web", view.Detail{Verbose: true})
	if err != nil {
		t.Fatal(err)
	}
	_, _ = terminal.Screen{Out: &screen}.Status(all), terminal.Screen{Out: &screen}.Explain(explanation, true)
	saved, err := recording.New(explanation, basis).Save(filepath.Join(dir, "recording"))
	if err != nil {
		t.Fatal(err)
	}
	inJSON, _ := json.Marshal([]any{all, explanation, saved})
	scrape := httptest.NewRecorder()
	p.metrics.Handler().ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	// The kubelet gives up on the pod, which ends its start.
	now = now.Add(time.Hour)
	p.timeline.Advance(now)
	p.act(func(step.CallKey, string) {}, now)
	writer.Close(time.Hour)
	recorded, _ := os.ReadFile(filepath.Join(dir, "history.jsonl")) // there is none if no step passed its budget
	recent, err := history.Read(t.Context(), dir, history.Query{})
	if err != nil {
		t.Fatal(err)
	}
	report := markdown.Report{Status: &all, Pods: []view.Explanation{explanation}, History: &recent}
	plainReport := report.Markdown()
	report.Anonymize(markdown.Known{})
	_ = exporter.Close(context.Background())
	collector.Close()
	return map[string]string{
		"terminal": screen.String(), "JSON": string(inJSON), "log": log.String(), "events": notifications.String(),
		"condition": fmt.Sprint(ofNode, condition), "spans": exported.String(), "metrics": scrape.Body.String(),
		"history": string(recorded), "line for a slow pod": slowLog.String(),
		"report": plainReport, "anonymized report": report.Markdown(),
	}
}

// A failure prints its seed; -rapid.seed runs it again.
func TestPlantedSecretsReachNoOutput(t *testing.T) {
	relay := startFailingRelay(t)
	pod := &cri.PodSandboxConfig{Metadata: &cri.PodSandboxMetadata{Namespace: "shop", Name: "web", Uid: "uid"}}
	told := map[string]bool{}
	rapid.Check(t, func(t *rapid.T) {
		planted := drawPlantedCall(t, pod)
		relay.call(t, plantedCall{method: "/runtime.v1.RuntimeService/CreateContainer", request: &cri.CreateContainerRequest{
			SandboxConfig: pod, Config: &cri.ContainerConfig{Metadata: &cri.ContainerMetadata{Name: "app"}},
		}})
		for range 3 {
			relay.call(t, planted)
		}
		batch, err := relay.feed.Read(nil)
		if err != nil {
			t.Fatal(err)
		}
		outputs := outputsOf(t, batch.Changes)
		for where, text := range outputs {
			if at := strings.Index(text, marker); at >= 0 {
				t.Fatalf("%q leaks into the %s: %q", planted.failure, where, text[max(0, at-200):at+len(marker)])
			}
			told[where] = told[where] || strings.Contains(text, plantedReason)
		}
		if !strings.Contains(outputs["spans"], plantedReason) {
			t.Fatalf("%q has lost its reason: %s", planted.failure, outputs["JSON"])
		}
	})
	for _, where := range []string{"terminal", "JSON", "log", "events", "history", "line for a slow pod", "report", "anonymized report"} {
		if !told[where] && !t.Failed() {
			t.Errorf("no error reached the %s, so its silence proves nothing", where)
		}
	}
}

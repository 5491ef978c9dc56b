package admin

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// echo puts the question into its answer.
type echo struct{}

func (echo) Status(_ context.Context, all bool) (view.Status, error) {
	return view.Status{Header: view.Header{Node: strconv.FormatBool(all)}}, nil
}

func (echo) Explain(ctx context.Context, pod string, detail view.Detail) (view.Explanation, error) {
	switch pod {
	case "absent":
		return view.Explanation{}, &view.NoSuchPod{Name: pod, Near: []string{"a/b"}}
	case "broken":
		return view.Explanation{}, errors.New("it\x1b broke")
	case "slow":
		<-ctx.Done()
		return view.Explanation{}, ctx.Err()
	}
	return view.Explanation{Header: view.Header{Node: strconv.FormatBool(detail.Verbose && detail.Logs)}, Pod: view.Pod{Ref: view.PodRef{Name: pod}}}, nil
}

func (echo) Record(context.Context, string) (recording.Recording, error) {
	return recording.Recording{}, nil
}

func (echo) Health(context.Context) (view.Health, error) { return view.Health{KubeletPID: 7}, nil }

func listen(t *testing.T) *net.UnixListener {
	t.Helper()
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(t.TempDir(), "s")})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func serve(t *testing.T) (socket string) {
	t.Helper()
	l := listen(t)
	done := make(chan error)
	metrics := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })
	go func() { done <- Serve(t.Context(), l, echo{}, metrics) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Errorf("Serve = %v", err)
		}
	})
	return l.Addr().String()
}

func TestQuestionsAndAnswersCross(t *testing.T) {
	var c Source = NewClient(serve(t))
	for _, flag := range []bool{false, true} {
		want := strconv.FormatBool(flag)
		if got, err := c.Status(t.Context(), flag); err != nil || got.Node != want {
			t.Errorf("Status(%t) = %+v, %v", flag, got, err)
		}
		const pod = "a/b &verbose=true#?%"
		if got, err := c.Explain(t.Context(), pod, view.Detail{Verbose: flag, Logs: flag}); err != nil || got.Node != want || got.Ref.Name != pod {
			t.Errorf("Explain(%t) = %+v, %v", flag, got, err)
		}
	}
	if got, err := c.Health(t.Context()); err != nil || got.KubeletPID != 7 {
		t.Errorf("Health = %+v, %v", got, err)
	}
}

func TestErrorsCross(t *testing.T) {
	c := NewClient(serve(t))
	_, err := c.Explain(t.Context(), "absent", view.Detail{})
	if got, _ := errors.AsType[*view.NoSuchPod](err); !reflect.DeepEqual(got, &view.NoSuchPod{Name: "absent", Near: []string{"a/b"}}) {
		t.Errorf("error = %#v", err)
	}
	if _, err := c.Explain(t.Context(), "broken", view.Detail{}); err == nil || err.Error() != "it? broke" {
		t.Errorf("error = %q", err)
	}
}

func TestSourceThatHangs(t *testing.T) {
	t.Parallel()
	if _, err := NewClient(serve(t)).Explain(t.Context(), "slow", view.Detail{}); !errors.Is(err, ErrNoAnswer) {
		t.Errorf("error = %v", err)
	}
}

func TestSocketThatNobodyAnswers(t *testing.T) {
	t.Parallel()
	l := listen(t)
	c := NewClient(l.Addr().String())
	if _, err := c.Health(t.Context()); !errors.Is(err, ErrNoAnswer) {
		t.Errorf("frozen: %v", err)
	}
	l.SetUnlinkOnClose(false)
	_ = l.Close()
	if _, err := c.Health(t.Context()); !errors.Is(err, ErrNotRunning) {
		t.Errorf("left behind: %v", err)
	}
	if _, err := NewClient(filepath.Join(t.TempDir(), "s")).Health(t.Context()); !errors.Is(err, ErrNotRunning) {
		t.Errorf("absent: %v", err)
	}
}

func TestServeReportsABrokenListener(t *testing.T) {
	l := listen(t)
	_ = l.Close()
	if err := Serve(t.Context(), l, echo{}, nil); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Serve = %v", err)
	}
}

func TestRequestLimits(t *testing.T) {
	socket := serve(t)
	for request, want := range map[string]int{
		"GET /metrics HTTP/1.0\r\n\r\n":                                                  http.StatusTeapot,
		"GET /v1/explain HTTP/1.0\r\n\r\n":                                               http.StatusBadRequest,
		"GET /v1/explain?pod=%1b HTTP/1.0\r\n\r\n":                                       http.StatusBadRequest,
		"GET /v1/explain?pod=" + strings.Repeat("x", maxPodName) + " HTTP/1.0\r\n\r\n":   http.StatusOK,
		"GET /v1/explain?pod=" + strings.Repeat("x", maxPodName+1) + " HTTP/1.0\r\n\r\n": http.StatusBadRequest,
		"GET /v1/status?" + strings.Repeat("x", 3*maxHeaderBytes):                        http.StatusRequestHeaderFieldsTooLarge,
		"GET /v1/status HTTP/1.0\r\nContent-Length: 999999999\r\n\r\n":                   http.StatusRequestEntityTooLarge,
		"POST /v1/status HTTP/1.0\r\n\r\n":                                               http.StatusMethodNotAllowed,
	} {
		conn, err := new(net.Dialer).DialContext(t.Context(), "unix", socket)
		if err != nil {
			t.Fatal(err)
		}
		_, _ = io.WriteString(conn, request)
		resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil {
			t.Fatalf("%.40q: %v", request, err)
		}
		if resp.StatusCode != want {
			t.Errorf("%.40q: status %d, want %d", request, resp.StatusCode, want)
		}
		_ = conn.Close()
		_ = resp.Body.Close()
	}
}

// FuzzRequest checks that only a bounded, printable name reaches the Source, whatever is sent.
func FuzzRequest(f *testing.F) {
	for _, target := range []string{"/v1/status?all=true", "/v1/health", "/v1/explain?pod=a%2Fb", "/v1/explain?pod=%ff%00;&pod=x", "/../x"} {
		f.Add("GET " + target + " HTTP/1.1\r\nHost: x\r\n\r\n")
	}
	handler := routes(echo{}, nil)
	f.Fuzz(func(t *testing.T, raw string) {
		req, err := http.ReadRequest(bufio.NewReader(strings.NewReader(raw)))
		if err != nil {
			return
		}
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		rec := httptest.NewRecorder()
		handler.ServeHTTP(rec, req.WithContext(ctx))
		if rec.Code != http.StatusOK {
			return
		}
		var got view.Explanation
		if err := json.Unmarshal(rec.Body.Bytes(), &got); err != nil || safetext.Line(got.Ref.Name, maxPodName) != got.Ref.Name {
			t.Fatalf("answer %q, %v", rec.Body, err)
		}
	})
}

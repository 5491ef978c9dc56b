// Package admin carries status, explain and health over the admin socket, as JSON over HTTP.
package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"runtime"
	"runtime/metrics"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/net/netutil"

	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

const (
	// maxPodName is a namespace of 63 bytes, a slash and a pod's name.
	maxPodName     = 64 + safetext.MaxName
	maxHeaderBytes = 4 << 10
	maxConnections = 64
	// answerTimeout is well above the time that a Source needs, even on a node where collectors hang.
	answerTimeout = 4 * time.Second
)

// A Source answers for one node. Its methods are called concurrently, and return soon after ctx ends.
type Source interface {
	Status(ctx context.Context, all bool) (view.Status, error)
	// Explain returns a *view.NoSuchPod if pod does not name exactly one.
	Explain(ctx context.Context, pod string, detail view.Detail) (view.Explanation, error)
	// Record is Explain, with the evidence.
	Record(ctx context.Context, pod string) (recording.Recording, error)
	Health(ctx context.Context) (view.Health, error)
}

// failure is the body of every answer but 200.
type failure struct {
	Error     string          `json:"error"`
	NoSuchPod *view.NoSuchPod `json:"noSuchPod,omitempty"`
}

// Serve answers on l until ctx ends, and then returns nil. It closes l. metrics, if not nil, is served at /metrics.
// Who may ask is up to the socket's permissions.
func Serve(ctx context.Context, l net.Listener, s Source, metrics http.Handler) error {
	server := &http.Server{
		Handler:        routes(s, metrics),
		MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout:    2 * time.Second,
		WriteTimeout:   answerTimeout + 5*time.Second,
		IdleTimeout:    5 * time.Second,
	}
	defer server.Close()
	served := make(chan error, 1)
	go func() { served <- server.Serve(netutil.LimitListener(l, maxConnections)) }()
	select {
	case err := <-served:
		return fmt.Errorf("admin socket: %w", err)
	case <-ctx.Done():
	}
	// Answers that are under way get a moment, so that a reload fails no command.
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = server.Shutdown(grace)
	<-served
	return nil
}

func routes(s Source, metrics http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /v1/status", answer(func(ctx context.Context, r *http.Request) (view.Status, error) {
		return s.Status(ctx, r.URL.Query().Get("all") == "true")
	}))
	mux.Handle("GET /v1/explain", answer(func(ctx context.Context, r *http.Request) (view.Explanation, error) {
		query := r.URL.Query()
		if err := CheckPodName(query.Get("pod")); err != nil {
			return view.Explanation{}, badRequest{err}
		}
		return s.Explain(ctx, query.Get("pod"), view.Detail{Verbose: query.Get("verbose") == "true", Logs: query.Get("logs") == "true"})
	}))
	mux.Handle("GET /v1/record", answer(func(ctx context.Context, r *http.Request) (recording.Recording, error) {
		return s.Record(ctx, r.URL.Query().Get("pod"))
	}))
	mux.Handle("GET /v1/health", answer(func(ctx context.Context, _ *http.Request) (view.Health, error) {
		return s.Health(ctx)
	}))
	mux.Handle("GET /v1/usage", answer(func(context.Context, *http.Request) (Usage, error) {
		return Measure(), nil
	}))
	if metrics != nil {
		mux.Handle("GET /metrics", metrics)
	}
	return mux
}

// A badRequest is an error that is the client's fault.
type badRequest struct{ error }

// CheckPodName says why name can be no pod's name or UID, if it cannot.
func CheckPodName(name string) error {
	switch {
	case name == "":
		return errors.New("the pod's name is empty")
	case len(name) > maxPodName:
		return fmt.Errorf("the pod's name is longer than %d bytes", maxPodName)
	case safetext.Line(name, maxPodName) != name:
		return errors.New("the pod's name has characters that cannot be printed")
	}
	return nil
}

func answer[T any](ask func(context.Context, *http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			w.Header().Set("Connection", "close")
			reply(w, http.StatusRequestEntityTooLarge, failure{Error: "a request has no body"})
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), answerTimeout)
		defer cancel()
		result, err := ask(ctx, r)
		if err == nil {
			reply(w, http.StatusOK, result)
			return
		}
		status, body := http.StatusInternalServerError, failure{Error: safetext.Message(err.Error())}
		switch {
		case errors.As(err, &body.NoSuchPod):
			status = http.StatusNotFound
		case errors.As(err, new(badRequest)):
			status = http.StatusBadRequest
		case ctx.Err() != nil:
			status = http.StatusGatewayTimeout
		}
		reply(w, status, body)
	}
}

func reply(w http.ResponseWriter, status int, body any) {
	data, err := json.Marshal(body)
	if err != nil {
		reply(w, http.StatusInternalServerError, failure{Error: err.Error()})
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(data) // the client has left
}

// Usage is what is still live in a process after a garbage collection, so that a leak can be told from garbage.
type Usage struct {
	PID        int    `json:"pid"`
	Goroutines int    `json:"goroutines"`
	HeapBytes  uint64 `json:"heapBytes"`
}

// Measure collects garbage first, so it is for when somebody asks, not for each scrape.
func Measure() Usage {
	runtime.GC()
	runtime.GC() // a sync.Pool gives up its buffers only at the second
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	return Usage{PID: os.Getpid(), Goroutines: runtime.NumGoroutine(), HeapBytes: live[0].Value.Uint64()}
}

const maxAnswerBytes = 64 << 20

var (
	// ErrNotRunning means that the socket is absent, or that nobody listens on it.
	ErrNotRunning = errors.New("crilens is not running")
	// ErrNoAnswer means that the socket took the question, and no answer came in time.
	ErrNoAnswer = errors.New("crilens does not answer")
)

// Client is the Source behind an admin socket. Its errors can be tested for ErrNotRunning, ErrNoAnswer,
// fs.ErrPermission and *view.NoSuchPod.
type Client struct {
	socket string
	http   http.Client
}

// NewClient returns a client for the socket at this path. It dials for each question, so there is nothing to close.
func NewClient(socket string) *Client {
	return &Client{socket, http.Client{
		Timeout: answerTimeout + time.Second,
		Transport: &http.Transport{
			DisableKeepAlives: true,
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, "unix", socket)
			},
		},
	}}
}

// Status implements Source.
func (c *Client) Status(ctx context.Context, all bool) (view.Status, error) {
	return get[view.Status](ctx, c, "/v1/status", url.Values{"all": {strconv.FormatBool(all)}})
}

// Explain implements Source.
func (c *Client) Explain(ctx context.Context, pod string, detail view.Detail) (view.Explanation, error) {
	return get[view.Explanation](ctx, c, "/v1/explain", url.Values{"pod": {pod}, "verbose": {strconv.FormatBool(detail.Verbose)}, "logs": {strconv.FormatBool(detail.Logs)}})
}

// Record implements Source.
func (c *Client) Record(ctx context.Context, pod string) (recording.Recording, error) {
	return get[recording.Recording](ctx, c, "/v1/record", url.Values{"pod": {pod}})
}

// Health implements Source.
func (c *Client) Health(ctx context.Context) (view.Health, error) {
	return get[view.Health](ctx, c, "/v1/health", nil)
}

func get[T any](ctx context.Context, c *Client, path string, query url.Values) (result T, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://crilens"+path+"?"+query.Encode(), nil)
	if err != nil {
		return result, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return result, c.unreachable(ctx, err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswerBytes))
	switch {
	case err != nil:
		return result, c.unreachable(ctx, err)
	case resp.StatusCode == http.StatusGatewayTimeout:
		return result, fmt.Errorf("%w on %s", ErrNoAnswer, c.socket)
	case resp.StatusCode != http.StatusOK:
		var f failure
		if json.Unmarshal(body, &f) == nil && f.NoSuchPod != nil {
			return result, f.NoSuchPod
		}
		return result, errors.New(safetext.Message(cmp.Or(f.Error, c.socket+" answered "+resp.Status)))
	}
	if err := json.Unmarshal(body, &result); err != nil {
		return result, fmt.Errorf("the answer on %s is not from crilens: %w", c.socket, err)
	}
	return result, nil
}

func (c *Client) unreachable(ctx context.Context, err error) error {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%s: %w", c.socket, fs.ErrPermission)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("%w: nothing serves %s", ErrNotRunning, c.socket)
	}
	// The wrapper only adds a URL that the user never typed.
	return fmt.Errorf("%w on %s: %w", ErrNoAnswer, c.socket, cmp.Or(errors.Unwrap(err), err))
}

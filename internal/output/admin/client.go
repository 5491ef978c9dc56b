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
	"strconv"
	"syscall"
	"time"

	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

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

// Package agent is the Helm chart's pod: it brings its node to the state that the chart's values ask for, once, and
// then says whether the node is in it. The proxy is a service of the node, and does not depend on the agent. In observe
// mode the agent is the observer itself.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"runtime/debug"
	"sync"
	"time"

	"github.com/crilens/crilens/internal/text/safetext"
)

// checkTimeout is within the readiness probe's.
const checkTimeout = 4 * time.Second

// Agent makes one change to a node.
type Agent struct {
	// Apply is called once, and is not interrupted. It is not tried again, since each try may restart the kubelet.
	Apply func(context.Context) error
	// Check, if set, says whether the node is still as Apply left it.
	Check func(context.Context) error
	// Then, if set, is called after an Apply that succeeded, and lasts until its context ends. An error ends the agent.
	Then func(context.Context) error
	Log  *slog.Logger

	mu       sync.Mutex
	applied  error
	notReady string // the reason that was last logged
}

// Run serves /ready on l until ctx ends. A failed Apply only keeps it from being ready: were it to exit, the kubelet
// would run it again.
func (a *Agent) Run(ctx context.Context, l net.Listener) error {
	a.mu.Lock()
	a.applied = errors.New("the change is under way")
	a.notReady = a.applied.Error()
	a.mu.Unlock()
	mux := http.NewServeMux()
	mux.HandleFunc("GET /ready", func(w http.ResponseWriter, r *http.Request) {
		if !a.ready(r.Context()) {
			// Anyone on the node may ask, so the reason goes to the log alone.
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	server := &http.Server{Handler: mux, ReadTimeout: checkTimeout, WriteTimeout: 2 * checkTimeout, MaxHeaderBytes: 4 << 10}
	served := make(chan error, 1)
	go func() { served <- server.Serve(l) }()

	err := a.Apply(context.WithoutCancel(ctx))
	if err != nil {
		err = fmt.Errorf("%w (delete this pod to try again)", err)
	}
	a.mu.Lock()
	a.applied = err
	a.mu.Unlock()
	// An install has read two binaries, and the idle agent would never allocate enough to start a garbage collection.
	debug.FreeOSMemory()

	if err == nil && a.Then != nil {
		defer server.Close()
		return a.Then(ctx)
	}
	a.ready(ctx)
	select {
	case err := <-served:
		return fmt.Errorf("readiness: %w", err)
	case <-ctx.Done():
		_ = server.Close()
		<-served
		return nil
	}
}

// ready logs each change of its answer, as the kubelet's event for a failed probe gives no reason.
func (a *Agent) ready(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	a.mu.Lock()
	defer a.mu.Unlock()
	err := a.applied
	if err == nil && a.Check != nil {
		err = a.Check(ctx)
	}
	reason := ""
	if err != nil {
		reason = safetext.Message(err.Error())
	}
	switch {
	case reason == a.notReady:
	case err == nil:
		a.Log.Info("ready")
	default:
		a.Log.Error("not ready", "reason", reason)
	}
	a.notReady = reason
	return err == nil
}

package observer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/apiserver"
	"github.com/crilens/crilens/internal/probe/kubelet"
	"github.com/crilens/crilens/internal/report/events"
	"github.com/crilens/crilens/internal/step"
)

const (
	// reconnect is longer than the kubelet takes to dial again.
	reconnect = 4 * time.Second
	// bypassAfter is how long a kubelet may run without connecting before it is taken to have gone another way.
	bypassAfter = 10 * time.Second
	// refresh is the longest that a warning goes without being written again. Events expire after an hour.
	refresh = 25 * time.Minute
)

// kubelets keeps track of the kubelet's process, which comes and goes.
type kubelets struct {
	mu      sync.Mutex
	process kubelet.Process // the last one that was found
	alive   bool
	peers   []int
}

func (k *kubelets) follow(ctx context.Context) {
	for misses := 0; ctx.Err() == nil; {
		// Some distributions have no kubelet process to find, ever.
		period := restPace
		if misses > 0 {
			period = time.Duration(1+min(misses/60, 9)) * time.Second / 2
		}
		sleepToBeat(ctx, period)
		if misses++; k.find() {
			misses = 0
		}
	}
}

func (k *kubelets) find() bool {
	k.mu.Lock()
	process, alive, peers := k.process, k.alive, k.peers
	k.mu.Unlock()
	if alive && (slices.Contains(peers, process.PID) || process.Alive()) { // a connection ends with its process
		return true
	}
	found, err := kubelet.Find(peers...)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.alive = err == nil; k.alive {
		k.process = found
	}
	return k.alive
}

// get returns the last kubelet that was found, with no PID if that has exited.
func (k *kubelets) get() kubelet.Process {
	k.mu.Lock()
	defer k.mu.Unlock()
	process := k.process
	if !k.alive {
		process.PID = 0
	}
	return process
}

func (k *kubelets) prefer(peers []int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.peers = peers
}

// identity is the node's, from the config where that gives it and from the kubelet otherwise.
func identity(cfg *config.Config, process kubelet.Process) (apiserver.Identity, error) {
	id := apiserver.Identity{
		Kubeconfig: cmp.Or(cfg.Kubeconfig, process.Kubeconfig),
		Node:       cmp.Or(cfg.NodeName, strings.ToLower(process.HostnameOverride)),
	}
	switch {
	case id.Kubeconfig != "":
		return id, nil
	case process.PID == 0:
		return id, errors.New("no kubelet is running from which to take a kubeconfig, and none was given with --kubeconfig")
	}
	return id, errors.New("the kubelet has no kubeconfig, and none was given with --kubeconfig")
}

// nodeName is the best guess before any credentials have been read.
func nodeName(cfg *config.Config) string { return cmp.Or(cfg.NodeName, apiserver.Hostname()) }

// route is what the relays tell of the kubelet's way to the runtime.
type route struct {
	clients map[int][]int // the peers of each relay
	relist  time.Time

	connected time.Time // when the kubelet was last seen to be
	kubelet   int
	// away is since when that kubelet has been running without being connected, and warned when that was last said.
	away, warned time.Time
	warnings     int32
}

func (r *route) note(read read) {
	if r.clients == nil {
		r.clients = map[int][]int{}
	}
	r.clients[read.relay] = read.Peers
	if read.gone {
		delete(r.clients, read.relay)
	}
	if read.Relist.After(r.relist) {
		r.relist = read.Relist
	}
}

func (r *route) peers() []int {
	var all []int
	for _, peers := range r.clients {
		all = append(all, peers...)
	}
	return all
}

func (r *route) proxied(now time.Time) bool { return now.Sub(r.connected) < reconnect }

func (r *route) bypassed(now time.Time) bool {
	return !r.away.IsZero() && now.Sub(r.away) >= bypassAfter
}

// takesNewCalls tells a kubelet that comes through crilens from one that went direct, and stays connected to an old
// relay only for the calls that it has there. The relay that serves is the observer's parent.
func (o *observer) takesNewCalls(pid int, now time.Time) bool {
	peers, read := o.route.clients[os.Getppid()] // a new observer may have read only an old relay so far
	if !read || slices.Contains(peers, pid) || now.Sub(o.route.relist) < reconnect {
		return true
	}
	// A runtime that answers nothing leaves the kubelet no new call to make.
	for s := range o.timeline.Calls() {
		if s.Call.Method == "Status" || s.Call.Method == step.ListPodSandbox {
			return true
		}
	}
	return false
}

func (o *observer) followKubelet(now time.Time) {
	r, pid, peers := &o.route, o.kubelets.get().PID, o.route.peers()
	if o.passive() {
		return
	}
	// Where no kubelet process can be seen, whoever lists the sandboxes is the kubelet.
	connected := slices.Contains(peers, pid) && pid != 0 || pid == 0 && len(peers) > 0 && now.Sub(r.relist) < time.Minute
	switch {
	case connected && (pid == 0 || o.takesNewCalls(pid, now)):
		r.connected, r.away, r.warned = now, time.Time{}, time.Time{}
	case pid == 0:
		r.away = time.Time{}
	case r.away.IsZero() || pid != r.kubelet:
		r.away = now
	}
	r.kubelet = pid
	if r.bypassed(now) && now.Sub(r.warned) > refresh {
		r.warned = now
		r.warnings++
		o.report(events.Notice{Reason: events.ProxyBypassed, Count: r.warnings, ForNode: fmt.Sprintf(
			"the kubelet (process %d) is not coming through crilens, so calls are neither timed nor cut. "+
				"It keeps a direct connection until it restarts. Try: crilens doctor", pid)})
	}
}

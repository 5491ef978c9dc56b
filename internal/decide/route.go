package decide

import (
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/timeline"
)

const (
	// reconnect is longer than the kubelet takes to dial again.
	reconnect = 4 * time.Second
	// bypassAfter is how long a kubelet may run without connecting before it is taken to have gone another way.
	bypassAfter = 10 * time.Second
)

// Route is what the relays tell of the kubelet's way to the runtime.
type Route struct {
	// Direct is set in observe mode, where the kubelet is meant to go straight to the runtime.
	Direct bool
	// Serving is the PID of the relay that takes new calls.
	Serving int
	// Kubelet is the PID that was last followed; zero if no kubelet process was found.
	Kubelet int

	clients map[int][]int // the peers of each relay
	relist  time.Time

	connected time.Time // when the kubelet was last seen to be
	// away is since when that kubelet has been running without being connected, and warned when that was last said.
	away, warned time.Time
	warnings     int32
}

// Note records a relay's peers, and when it last saw the sandboxes listed.
func (r *Route) Note(relay int, peers []int, relist time.Time, gone bool) {
	if r.clients == nil {
		r.clients = map[int][]int{}
	}
	if r.clients[relay] = peers; gone {
		delete(r.clients, relay)
	}
	if relist.After(r.relist) {
		r.relist = relist
	}
}

// Peers are the processes that are connected to any relay.
func (r *Route) Peers() []int {
	var all []int
	for _, peers := range r.clients {
		all = append(all, peers...)
	}
	return all
}

// Proxied reports whether the kubelet's calls come through a relay, or did until a moment ago.
func (r *Route) Proxied(now time.Time) bool { return now.Sub(r.connected) < reconnect }

// Connected is Proxied, without that moment's allowance for a kubelet that is seen to run.
func (r *Route) Connected(now time.Time) bool { return r.Proxied(now) && r.away.IsZero() }

// watched reports whether crilens sees as much of the kubelet as its mode allows.
func (r *Route) watched(now time.Time) bool { return r.Direct || r.Connected(now) }

// Awaited reports whether a kubelet runs that has not come through, but has yet to dial or has only just done so.
func (r *Route) Awaited(now time.Time) bool {
	return r.Kubelet != 0 && !r.watched(now) && (r.away.IsZero() || now.Sub(r.away) < reconnect)
}

// LastRelist is when the kubelet last listed the sandboxes; zero while that cannot be seen.
func (r *Route) LastRelist(now time.Time) time.Time {
	if !r.Proxied(now) {
		return time.Time{}
	}
	return r.relist
}

func (r *Route) bypassed(now time.Time) bool {
	return !r.away.IsZero() && now.Sub(r.away) >= bypassAfter
}

// takesNewCalls tells a kubelet that comes through crilens from one that went direct, and stays connected to an old
// relay only for the calls that it has there.
func (r *Route) takesNewCalls(pid int, t *timeline.Timeline, now time.Time) bool {
	peers, read := r.clients[r.Serving] // a new observer may have read only an old relay so far
	if !read || slices.Contains(peers, pid) || now.Sub(r.relist) < reconnect {
		return true
	}
	// A runtime that answers nothing leaves the kubelet no new call to make.
	for s := range t.Calls() {
		if s.Call.Method == "Status" || s.Call.Method.Relists() {
			return true
		}
	}
	return false
}

// Follow works out the route of the kubelet with that PID, and returns the warning that is due if it bypasses crilens.
// One that has not dialled yet has gone no way at all. The warning waits while rerouting reports that a command is still
// changing the route, as an install does until the old kubelet has stopped.
func (r *Route) Follow(pid int, dialled bool, rerouting func() bool, t *timeline.Timeline, now time.Time) []Notification {
	peers := r.Peers()
	switch {
	// Where no kubelet process can be seen, whoever lists the sandboxes is the kubelet.
	case pid == 0 && len(peers) > 0 && now.Sub(r.relist) < time.Minute,
		pid != 0 && slices.Contains(peers, pid) && r.takesNewCalls(pid, t, now):
		r.connected, r.away, r.warned = now, time.Time{}, time.Time{}
	case pid == 0, !dialled, r.Direct:
		r.away = time.Time{}
	case r.away.IsZero() || pid != r.Kubelet:
		r.away = now
	}
	if r.Kubelet = pid; !r.bypassed(now) || now.Sub(r.warned) <= Refresh || rerouting() {
		return nil
	}
	r.warned = now
	r.warnings++
	return []Notification{{Reason: ProxyBypassed, Count: r.warnings, ForNode: fmt.Sprintf(
		"the kubelet (process %d) is not coming through crilens, so calls are neither timed nor cut. "+
			"It keeps a direct connection until it restarts. Try: crilens doctor", pid)}}
}

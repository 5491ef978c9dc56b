package evidence

import "time"

// Lease is the node's Lease, the kubelet's heartbeat in the API server. It is zero unless it was read just now.
type Lease struct {
	Name string
	// Renewed is the time that the kubelet wrote into it, and so is by this node's clock.
	Renewed time.Time
	// Interval is how often the kubelet should renew it.
	Interval time.Duration
	// Unrenewed is for how long it had not been renewed when it was read. An outage of the API server that crilens saw
	// does not count.
	Unrenewed time.Duration
}

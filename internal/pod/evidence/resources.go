package evidence

import (
	"net/netip"
	"slices"
	"strings"
	"time"
)

// ResourceKind is something of which a node has only so much, in the words that a summary uses.
type ResourceKind string

// The kinds of resource.
const (
	Space            ResourceKind = "space"
	Inodes           ResourceKind = "inodes"
	PIDs             ResourceKind = "PIDs"
	Descriptors      ResourceKind = "file descriptors"
	InotifyInstances ResourceKind = "inotify instances"
	InotifyWatches   ResourceKind = "inotify watches"
	Addresses        ResourceKind = "pod addresses"
)

// Scope is what draws on a resource, in the words that a summary uses.
type Scope string

// The scopes of a filesystem, and those of a limit.
const (
	RuntimeRoot  Scope = "the runtime's images and containers"
	RuntimeState Scope = "the runtime's state"
	KubeletRoot  Scope = "the kubelet's files"
	PodLogs      Scope = "the pods' logs"

	OfNode    Scope = "the whole node"
	OfRuntime Scope = "the runtime"
	OfPods    Scope = "all pods together"
)

// Resource is one measurement.
type Resource struct {
	Kind   ResourceKind
	Scopes []Scope
	// Path is a mount point, the file that sets a limit, or the directory of leases.
	Path string
	// Used and Total are in bytes for Space. Reserved is the part of what is left that others than root cannot have.
	Used, Total, Reserved int64
	// Top uses most, if that is known.
	Top Consumer
	// Range and Unlisted are for Addresses: the leases whose sandbox the runtime does not list.
	Range    string
	Unlisted []AddressLease
}

// Consumer is a pod or a process, and how much of a resource it has.
type Consumer struct {
	Pod     PodRef
	Process ProcessRef
	Used    int64
}

// AddressLease is an address that the CNI plugin host-local has given to a sandbox.
type AddressLease struct {
	SandboxID string
	Since     time.Time
}

// Layout is where the runtime says that it keeps things. Any of it may be unknown.
type Layout struct {
	Root, State string
	// CNIConfig is the directory in which it looks for the network's configuration.
	CNIConfig string
	Pools     []AddressPool
}

// AddressPool is a set of ranges from which host-local gives each pod one address.
type AddressPool struct {
	// Dir has the leases.
	Dir    string
	Ranges []AddressRange
}

// AddressRange includes both its ends.
type AddressRange struct{ First, Last netip.Addr }

// shortages are the words, in lower case, in which a failure may tell of a lack.
var shortages = map[ResourceKind][]string{
	Space:            {"no space left on device"},
	Inodes:           {"no space left on device"},
	InotifyWatches:   {"no space left on device"},
	Descriptors:      {"too many open files"},
	InotifyInstances: {"too many open files"},
	Addresses:        {"no ip addresses available"},
	// When runc's child cannot start a thread, runc may see only that it is gone.
	PIDs: {"resource temporarily unavailable", "can't fork", "cannot fork", "pthread_create", "new os thread", "pid from pipe", "init-p", "procready"},
}

// HintsAt reports whether the error is one that a lack of the resource would give.
func (f Failure) HintsAt(kind ResourceKind) bool {
	text := strings.ToLower(f.Error)
	return slices.ContainsFunc(shortages[kind], func(words string) bool { return strings.Contains(text, words) })
}

// LacksSandbox reports whether the pod is to run, and has no sandbox that does.
func (s Snapshot) LacksSandbox() bool {
	return s.API != nil && !s.Deleting && s.Node.ListedAnew() && !s.InRuntime().Alive()
}

package evidence

import (
	"math"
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

// Limits is what a pod's cgroup allows, and what it has counted since the kubelet made it. That cgroup outlasts the
// pod's sandboxes and containers. A field is nil if the cgroup was not found.
type Limits struct {
	Memory, PIDs *Limit
}

// Unlimited is the Max of a cgroup with no limit.
const Unlimited = math.MaxInt64

// Limit is a cgroup's account of one resource, in bytes or in tasks.
type Limit struct {
	Dir string
	// Peak is zero on a kernel that keeps none.
	Max, Current, Peak int64
	// Held is the part of Current that belongs to the pod's present sandbox and containers. It is read for cgroup v1's memory.
	Held int64
	// Counted is set if the kernel counts for the cgroups below this one too. Refusals is then how often a limit of these
	// cgroups could not be kept, and Kills how many of their processes were killed for memory, whoever lacked it.
	Counted         bool
	Refusals, Kills int64
}

// CPUUse is how a process fared with the scheduler in the last few seconds. It is zero until it has been read twice.
type CPUUse struct {
	// Ran and Waited are summed over its threads. Waited is the time that they were runnable without running.
	Over, Ran, Waited time.Duration
	// Quota is the one, of its cgroup and those above, that ran out most often. It is zero if none did.
	Quota Quota
}

// Quota is a cgroup's limit on CPU time.
type Quota struct {
	File       string
	Millicores int64
	// Throttled counts the Periods in which it ran out.
	Periods, Throttled int64
}

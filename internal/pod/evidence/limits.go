package evidence

import (
	"math"
	"time"
)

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

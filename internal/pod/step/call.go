package step

import (
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/crilens/crilens/internal/pod/traceid"
)

// Pace is how often the observer learns of calls. RestPace replaces it while nothing on the node moves, as wake-ups
// are then most of the observer's CPU time. A call that begins meanwhile is read late, but with its true start.
const Pace, RestPace = 200 * time.Millisecond, time.Second

// Call is one CRI call. It holds no secret. Its times count from the start of the relay, on a clock that never steps.
type Call struct {
	ID     uint64 `json:"id"`
	Method Name   `json:"method"`
	// FullMethod is set when Method is Other.
	FullMethod string `json:"fullMethod,omitempty"`
	// Endless marks an event stream.
	Endless bool          `json:"endless,omitempty"`
	Start   time.Duration `json:"start"`
	// Target is nil for a call about the whole node, and for one that could not be read.
	Target *Target `json:"target,omitempty"`
	End    *End    `json:"end,omitempty"`
}

// Target is what a call is about. The relay knows the pod of an ID only if it saw that ID being made.
type Target struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod,omitempty"`
	UID       string `json:"uid,omitempty"`

	SandboxID   string `json:"sandboxID,omitempty"`
	ContainerID string `json:"containerID,omitempty"`
	Container   string `json:"container,omitempty"`
	// Attempt is the kubelet's count of restarts of the container, or of the sandbox.
	Attempt uint32 `json:"attempt,omitempty"`
	Image   string `json:"image,omitempty"`

	// Handler and Labels come with RunPodSandbox.
	Handler string            `json:"handler,omitempty"`
	Labels  map[string]string `json:"labels,omitempty"`

	// Granted is the grace period of a stop, or the timeout of an exec. The kubelet gives none to a hook.
	Granted    time.Duration `json:"granted,omitempty"`
	Executable string        `json:"executable,omitempty"`
	// HasPreStop is set when the container was created with a preStop hook.
	HasPreStop bool `json:"hasPreStop,omitempty"`

	// Span is the context that the relay put in traceparent. Caller is the sampled one that it passed on instead.
	Span   traceid.Context `json:"span,omitzero"`
	Caller traceid.Context `json:"caller,omitzero"`
}

// End is how a call ended, as its caller saw it.
type End struct {
	At      time.Duration `json:"at"`
	Outcome Outcome       `json:"outcome"`
	Code    uint32        `json:"code,omitempty"` // the gRPC status code
	Error   string        `json:"error,omitempty"`
	// Class is that of the error before it was redacted.
	Class ErrorClass `json:"class,omitempty"`
	// Made is the ID of the sandbox or container that the call made.
	Made string `json:"made,omitempty"`
	// ExitCode is that of a hook.
	ExitCode int32 `json:"exitCode,omitempty"`
}

// CallKey names a call among those of all relays.
type CallKey struct {
	Relay int
	ID    uint64
}

// Change is the beginning of a call, or if Call.End is set, its end. Each call begins once and then ends once.
type Change struct {
	Key  CallKey
	Call Call
	At   time.Time
	// Replayed marks history that an earlier observer has reported.
	Replayed bool
	// Lost marks an end that the observer missed. Call.End is then a placeholder, and says nothing of the outcome.
	Lost bool
}

// Hook reports whether the call runs a command with no time limit, as the kubelet does only for lifecycle hooks.
func (c Call) Hook() bool {
	return c.Method == ExecSync && c.Target != nil && c.Target.Granted == 0
}

// Granted is the time that the call may take by design.
func (c Call) Granted() time.Duration {
	if c.Target == nil {
		return 0
	}
	return c.Target.Granted
}

// Poll reports whether the call only reads state, as lists, status calls and probes do.
func (c Call) Poll() bool { return !c.Method.Is(Lifecycle) && !c.Hook() }

// Expected reports whether the kubelet treats this result of a poll as routine.
func (e End) Expected() bool {
	code := codes.Code(e.Code)
	return code == codes.OK || code == codes.NotFound || code == codes.Unimplemented || code == codes.Canceled
}

// Bounds are the upper bounds, in seconds, of the buckets of every duration histogram. They are part of the protocol.
var Bounds = [...]float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600}

// Tally counts calls that were too quick and too ordinary to be listed one by one.
type Tally struct {
	Method  Name          `json:"method"`
	Outcome Outcome       `json:"outcome"`
	Sum     time.Duration `json:"sum"`
	// Buckets are not cumulative. The last is for durations past all Bounds.
	Buckets [len(Bounds) + 1]uint64 `json:"buckets"`
}

// Add counts one call.
func (t *Tally) Add(d time.Duration) {
	i, _ := slices.BinarySearch(Bounds[:], d.Seconds())
	t.Buckets[i]++
	t.Sum += d
}

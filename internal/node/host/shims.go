package host

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// A question is outstanding to a shim for however long it takes, and there is at most one. It waits on a socket, which
// costs no thread, and ends with the shim. It keeps the last answer, without its Pod and Process.
type question struct {
	try.One[evidence.Shim]
	call atomic.Pointer[call] // the latest that was made
}

type call struct {
	method string
	since  time.Time
}

type endpoint struct {
	shimEndpoint
	err error
}

// askShim starts a question about the given tasks and reports true, unless one is outstanding or the shim has no API.
func (ins *inspection) askShim(ctx context.Context, p *process, tasks []string) bool {
	q, id, bundle := &p.question, p.id.shimID, ins.view.Path(p.PID, "cwd")
	if q.Outstanding() || !evidence.ShimNamed(p.id.name).Answers {
		return false
	}
	at, ok := ins.endpoints.Do(ctx, ins.pool, p.key(), func() (at endpoint) {
		at.shimEndpoint, at.err = readEndpoint(bundle)
		return at
	})
	before, _ := q.Latest()
	q.call.Store(&call{"Connect", time.Now()})
	return ok && q.Start(nil, func() (answer evidence.Shim) {
		if at.err == nil {
			answer, at.err = q.ask(ins.lifetime, at.shimEndpoint, id, tasks, before.Tasks)
		}
		if at.err != nil {
			answer.Failure = safetext.Message(at.err.Error())
		}
		return answer
	})
}

// ask makes only calls that change nothing. Connect takes no task's lock, while State waits for any runc command on the task.
func (q *question) ask(ctx context.Context, at shimEndpoint, id string, tasks []string, before []evidence.Task) (answer evidence.Shim, err error) {
	conn, err := socket.Dial(ctx, at.Socket) // the kernel accepts for the shim, whatever its health
	if err != nil {
		return answer, err
	}
	client := ttrpc.NewClient(conn)
	defer client.Close()
	// Both versions of the task API have the same messages for these calls.
	send := func(method string, request, reply proto.Message) error {
		q.call.Store(&call{method, time.Now()})
		return client.Call(ctx, fmt.Sprintf("containerd.task.v%d.Task", at.Version), method, request, reply)
	}
	connect := func() error { return send("Connect", &task.ConnectRequest{ID: id}, &task.ConnectResponse{}) }
	// A shim can be older than its bundle says, as shims outlive an upgrade of containerd.
	if err = connect(); status.Code(err) == codes.Unimplemented && at.Version == 3 {
		at.Version = 2
		err = connect()
	}
	if answer.Version = at.Version; err != nil {
		return answer, err
	}
	for _, id := range tasks {
		var reply task.StateResponse
		if err := send("State", &task.StateRequest{ID: id}, &reply); status.Code(err) == codes.NotFound {
			continue
		} else if err != nil {
			return answer, err
		}
		now := evidence.Task{ID: id, State: strings.ToLower(reply.GetStatus().String()), PID: int(reply.GetPid()), Since: time.Now()}
		if i := slices.IndexFunc(before, func(old evidence.Task) bool { return old.ID == id && old.State == now.State }); i >= 0 {
			now.Since = before[i].Since
		}
		answer.Tasks = append(answer.Tasks, now)
	}
	return answer, nil
}

// report says how the shim has answered so far, and whether it was ever asked.
func (q *question) report() (report evidence.Shim, asked bool) {
	outstanding := q.Outstanding()
	if report, _ = q.Latest(); outstanding {
		call := q.call.Load()
		report.Unanswered, report.Silent = call.method, time.Since(call.since)
	}
	return report, !q.Began().IsZero()
}

// taskOf returns the container whose main process the shim says that pid is. Under cgroup v1, a process that is
// exiting no longer shows its cgroup.
func (q *question) taskOf(pid int) string {
	answer, _ := q.Latest()
	if i := slices.IndexFunc(answer.Tasks, func(t evidence.Task) bool { return t.PID == pid }); i >= 0 {
		return answer.Tasks[i].ID
	}
	return ""
}

// commandOf returns the oldest OCI runtime command that a shim is running.
func (ins *inspection) commandOf(ctx context.Context, p *process) evidence.ProcessRef {
	for _, child := range p.children {
		if id := ins.identify(ctx, child); id != nil && id.ociVerb != "" && !child.Dead() {
			return evidence.ProcessRef{PID: child.PID, Name: id.name}
		}
	}
	return evidence.ProcessRef{}
}

// maxBundleFile is far more than a pod's spec can come to, which the API server limits to 1.5 MiB.
const maxBundleFile = 8 << 20

// shimEndpoint is where a shim listens, and the version of the task API that it speaks.
type shimEndpoint struct {
	Socket  string
	Version int
}

// readEndpoint reads a shim's endpoint from its bundle.
func readEndpoint(bundle string) (shimEndpoint, error) {
	data, err := proc.ReadFile(path.Join(bundle, "bootstrap.json"), maxBundleFile)
	if errors.Is(err, os.ErrNotExist) {
		data, err = proc.ReadFile(path.Join(bundle, "address"), maxBundleFile) // before containerd 2.0
	}
	if errors.Is(err, os.ErrNotExist) {
		return shimEndpoint{}, errors.New("it has not written its address")
	} else if err != nil {
		return shimEndpoint{}, err
	}
	return parseEndpoint(data)
}

func parseEndpoint(data []byte) (shimEndpoint, error) {
	params := struct {
		Version           int
		Address, Protocol string
	}{Version: 2, Protocol: "ttrpc"}
	if text := strings.TrimSpace(string(data)); !strings.HasPrefix(text, "{") {
		params.Address = text
	} else if err := json.Unmarshal(data, &params); err != nil {
		return shimEndpoint{}, fmt.Errorf("its bootstrap.json is malformed: %w", err)
	}
	socket := strings.TrimPrefix(params.Address, "unix://")
	switch {
	case params.Protocol != "ttrpc":
		return shimEndpoint{}, fmt.Errorf("it speaks %.20q rather than ttrpc", params.Protocol)
	case params.Version != 2 && params.Version != 3:
		return shimEndpoint{}, fmt.Errorf("it speaks version %d of the task API", params.Version)
	case !path.IsAbs(socket):
		return shimEndpoint{}, fmt.Errorf("its address %.120q is not a unix socket's path", params.Address)
	}
	return shimEndpoint{Socket: socket, Version: params.Version}, nil
}

// bundlePod returns the UID of the pod that a bundle was made for. It is the only link between a pod and a sandbox that
// is still being created, which the CRI does not list. A pod's own annotations can reach the spec, so only the keys that
// the bundle's maker overwrites are to be believed.
func bundlePod(bundle string, kind evidence.ShimKind) string {
	data, _ := proc.ReadFile(path.Join(bundle, "config.json"), maxBundleFile) // what cannot be read is no spec
	return parsePodUID(data, kind)
}

func parsePodUID(data []byte, kind evidence.ShimKind) string {
	var spec struct {
		Annotations map[string]string `json:"annotations"`
	}
	if json.Unmarshal(data, &spec) != nil {
		return ""
	}
	if logs := spec.Annotations[kind.LogsKey]; strings.Contains(logs, "_") {
		return logs[strings.LastIndexByte(logs, '_')+1:] // NAMESPACE_NAME_UID; early 1.6 has no key for the UID
	}
	return spec.Annotations[kind.UIDKey]
}

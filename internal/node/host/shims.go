package host

import (
	"context"
	"maps"
	"sync/atomic"
	"time"

	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// shims keeps at most one question outstanding to each shim, for however long it takes. A question waits on a
// socket, which costs no thread, and ends with the shim.
type shims struct {
	ctx       context.Context
	questions map[key]*question
}

// question keeps a shim's last answer, without its Pod and Process.
type question struct {
	try.One[evidence.Shim]
	call atomic.Pointer[call] // the latest that was made
}

type call struct {
	method string
	since  time.Time
}

func (q *question) begin(method string) { q.call.Store(&call{method, time.Now()}) }

type endpoint struct {
	shimEndpoint
	err error
}

// askShim starts a question about the given tasks and reports true, unless one is outstanding or the shim has no API.
func (ins *inspection) askShim(ctx context.Context, p *process, tasks []string) bool {
	s := ins.shims
	q := s.questions[p.key()]
	if q == nil {
		q = &question{}
	}
	if q.Outstanding() || p.id.name == "conmon" {
		return false
	}

	bundle := ins.view.Path(p.PID, "cwd")
	at, ok := ins.endpoints.Do(ctx, ins.pool, p.key(), func() (at endpoint) {
		at.shimEndpoint, at.err = readEndpoint(bundle)
		return at
	})
	if !ok {
		return false
	}
	s.questions[p.key()] = q
	id := p.id.shimID
	before, _ := q.Latest()
	q.begin("Connect")
	return q.Start(nil, func() evidence.Shim {
		answer, err := evidence.Shim{}, at.err
		if err == nil {
			answer, err = s.ask(q, at.shimEndpoint, id, tasks)
		}
		if err != nil {
			answer.Failure = safetext.Message(err.Error())
		}
		for i, task := range answer.Tasks {
			for _, old := range before.Tasks {
				if old.ID == task.ID && old.State == task.State {
					answer.Tasks[i].Since = old.Since
				}
			}
		}
		return answer
	})
}

func (s *shims) ask(q *question, at shimEndpoint, id string, tasks []string) (evidence.Shim, error) {
	var answer evidence.Shim
	client, err := dialShim(s.ctx, at)
	if err != nil {
		return answer, err
	}
	defer client.Close()
	q.begin("Connect")
	if answer.Version, err = client.Ping(s.ctx, id); err != nil {
		return answer, err
	}
	for _, id := range tasks {
		q.begin("State")
		task, found, err := client.Task(s.ctx, id)
		if err != nil {
			return answer, err
		} else if found {
			task.Since = time.Now()
			answer.Tasks = append(answer.Tasks, task)
		}
	}
	return answer, nil
}

// report says how a shim has answered so far.
func (s *shims) report(p *process) (evidence.Shim, bool) {
	q := s.questions[p.key()]
	if q == nil {
		return evidence.Shim{}, false
	}
	outstanding := q.Outstanding()
	report, _ := q.Latest()
	if call := q.call.Load(); outstanding {
		report.Unanswered, report.Silent = call.method, time.Since(call.since)
	}
	return report, true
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

// taskOf returns the container whose main process a shim says that pid is. Under cgroup v1, a process that is
// exiting no longer shows its cgroup.
func (s *shims) taskOf(p *process, pid int) string {
	report, _ := s.report(p)
	for _, task := range report.Tasks {
		if task.PID == pid {
			return task.ID
		}
	}
	return ""
}

// forget drops the shims that have ended.
func (s *shims) forget(table map[int]*process) {
	maps.DeleteFunc(s.questions, func(k key, q *question) bool {
		p := table[k.pid]
		return (p == nil || p.key() != k) && !q.Outstanding()
	})
}

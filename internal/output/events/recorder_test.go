package events

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// server keeps events by name, as the API server does.
type server struct {
	*Recorder
	log strings.Builder

	mu      sync.Mutex
	refuse  func(*corev1.Event) error
	events  map[string]*corev1.Event
	dropped int
}

func withServer(t *testing.T, test func(*testing.T, *server)) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{events: map[string]*corev1.Event{}}
		s.Recorder = NewRecorder(Options{
			Log: slog.New(slog.NewTextHandler(&s.log, nil)), Pod: true, Node: true, NodeName: func() string { return "n1" },
			Write: s.write, Dropped: func() { s.mu.Lock(); s.dropped++; s.mu.Unlock() },
		})
		go s.Run(t.Context())
		test(t, s)
	})
}

func (s *server) write(_ context.Context, event *corev1.Event) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refuse != nil {
		if err := s.refuse(event); err != nil {
			return err
		}
	}
	s.events[event.Namespace+"/"+event.Name] = event
	return nil
}

func (s *server) refusing(refuse func(*corev1.Event) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refuse = refuse
}

func (s *server) messages(kind string) (messages []string) {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for event := range maps.Values(s.events) {
		if event.InvolvedObject.Kind == kind {
			messages = append(messages, event.Message)
		}
	}
	slices.Sort(messages)
	return messages
}

func (s *server) require(t *testing.T, kind string, want ...string) {
	t.Helper()
	if got := s.messages(kind); !slices.Equal(got, want) {
		t.Errorf("the %s has %q, want %q", kind, got, want)
	}
}

func overBudget(pod string) decide.Notification {
	return decide.Notification{
		Reason: decide.StepOverBudget, Pod: evidence.PodRef{Namespace: "shop", Name: pod, UID: "uid-" + pod}, Step: step.RunPodSandbox,
		Cause: "cni-hung", ForPod: "slow", ForNode: "slow, on /run/lock", Count: 1,
	}
}

func TestEachReaderGetsItsOwnText(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.Report(overBudget("web"))
		s.require(t, "Pod", "slow")
		s.require(t, "Node", "pod shop/web: slow, on /run/lock")
		if log := s.log.String(); !strings.Contains(log, `level=WARN msg="slow, on /run/lock" reason=StepOverBudget pod=shop/web`) {
			t.Errorf("the log has %q", log)
		}
	})
}

func TestOnlyTheNodesAnnotationHasEvidence(t *testing.T) {
	d := Delivery{Notification: overBudget("web")}
	d.Overrun = decide.Overrun{Since: time.Now(), Advice: "ask", OperatorAdvice: "look: ps -p 12", Command: "ps -p 12", Evidence: []string{"/run/lock"}}
	if w, ok := kube.WarningOf(d.event("n1", true)); !ok || !w.SetsPodStuck || w.Advice != "ask" || w.Command != "" || w.Evidence != nil {
		t.Errorf("the pod's has %+v", w)
	}
	d.ToNode = true
	if w, ok := kube.WarningOf(d.event("n1", true)); !ok || w.PodUID != "uid-web" || w.Command != "ps -p 12" || len(w.Evidence) != 1 {
		t.Errorf("the Node's has %+v", w)
	}
}

func TestNewsOfTheSameStepUpdatesItsEvent(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		n := overBudget("web")
		for n.Count = 1; n.Count <= 40; n.Count++ {
			n.ForPod = fmt.Sprint("update ", n.Count)
			s.Report(n)
			time.Sleep(time.Minute)
		}
		s.require(t, "Pod", "update 40")
	})
}

func TestEventsWaitForTheAPIServer(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.refusing(func(*corev1.Event) error { return errors.New("connection refused") })
		s.Report(overBudget("too-old"))
		time.Sleep(maxDelay)
		recent := overBudget("web")
		recent.ForPod = "recent"
		s.Report(recent)
		time.Sleep(time.Minute)
		s.refusing(nil)
		time.Sleep(time.Minute)
		s.require(t, "Pod", "recent")
		if s.dropped != 2 {
			t.Errorf("%d were counted as dropped, want the old one's two", s.dropped)
		}
	})
}

func TestEventWrittenAfterAnOutageKeepsItsFirstTime(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.refusing(func(*corev1.Event) error { return errors.New("connection refused") })
		began, n := time.Now(), overBudget("web")
		for n.Count = 1; n.Count <= 3; n.Count++ {
			s.Report(n)
			time.Sleep(time.Minute)
		}
		s.refusing(nil)
		time.Sleep(time.Minute)
		s.require(t, "Pod", "slow")
		for name, event := range s.events {
			if first, last := event.FirstTimestamp.Sub(began), event.LastTimestamp.Sub(began); first != 0 || last != 2*time.Minute {
				t.Errorf("%s lasts from %s to %s, want 0s to 2m", name, first, last)
			}
		}
	})
}

func TestOneFailingWriteHoldsUpNoOther(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.refusing(func(event *corev1.Event) error {
			if event.InvolvedObject.Name != "web" {
				return errors.New("timeout")
			}
			return nil
		})
		for i := range 2 * writers {
			s.Report(overBudget(fmt.Sprint("unlucky-", i)))
		}
		s.Report(overBudget("web"))
		s.require(t, "Pod", "slow")
	})
}

func TestWhatATerminatingNamespaceRefusesGoesToTheNode(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		n := overBudget("web")
		n.PodOnly = true
		s.Report(n)
		s.require(t, "Node")

		s.refusing(func(event *corev1.Event) error {
			if event.Namespace != "shop" {
				return nil
			}
			err := apierrors.NewForbidden(corev1.Resource("events"), event.Name, errors.New("it is being terminated"))
			err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: corev1.NamespaceTerminatingCause}}
			return err
		})
		s.Report(n)
		s.require(t, "Node", "pod shop/web: slow, on /run/lock")
	})
}

func TestCrowdSharesAnEventOnTheNode(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		for i := range 110 {
			s.Report(overBudget(fmt.Sprint("web-", i)))
		}
		other := overBudget("db")
		other.Cause, other.ForNode = "mount-blocked", "another cause"
		s.Report(other)
		onPods, onNode := s.messages("Pod"), s.messages("Node")
		if len(onPods) != 111 || len(onNode) != crowdBurst+2 || !slices.Contains(onNode, "pod shop/db: another cause") {
			t.Errorf("the pods have %d events, and the Node has %q", len(onPods), onNode)
		}
	})
}

func TestEventOfTheLongestPodNameIsValid(t *testing.T) {
	event := Delivery{Notification: overBudget(strings.Repeat("a", 199) + "." + strings.Repeat("b", 53))}.event("n1", true)
	if problems := validation.IsDNS1123Subdomain(event.Name); len(problems) > 0 {
		t.Errorf("%s: %v", event.Name, problems)
	}
}

func TestNodesEventsGoWhereTenantsCannotRead(t *testing.T) {
	node := strings.Repeat("n", validation.DNS1123SubdomainMaxLength)
	e := Delivery{Notification: overBudget("web"), ToNode: true, At: time.Now()}.event(node, true)
	// The API server refuses the event in kube-system if any of these is missing or too long.
	if e.Namespace != "kube-system" || e.EventTime.IsZero() || e.Action == "" || e.ReportingController == "" ||
		e.ReportingInstance == "" || len(e.ReportingInstance) > 128 || e.LastTimestamp.IsZero() {
		t.Errorf("the Node's event is %+v", e)
	}
	if e := (Delivery{Notification: overBudget("web"), At: time.Now()}).event(node, true); e.Namespace != "shop" || strings.Contains(e.Message, "/run/lock") {
		t.Errorf("the pod's event is %+v", e)
	}
}

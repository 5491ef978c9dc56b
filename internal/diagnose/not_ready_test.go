package diagnose

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestNotReady(t *testing.T) {
	type change = func(*evidence.Snapshot)
	ago := func(d time.Duration) metav1.Time { return metav1.NewTime(probedAt.Add(-d)) }
	listens := func(address string, seen evidence.Sockets) change {
		seen.Listening = []netip.AddrPort{netip.MustParseAddrPort(address)}
		return func(s *evidence.Snapshot) { s.Node.Sockets = map[string]evidence.Sockets{"id": seen} }
	}
	starting := func(last time.Duration) change {
		return func(s *evidence.Snapshot) {
			c := &s.API.Spec.Containers[0]
			c.StartupProbe = c.ReadinessProbe
			s.API.Status.ContainerStatuses[0].LastTerminationState.Terminated = &corev1.ContainerStateTerminated{
				StartedAt: ago(time.Minute + last), FinishedAt: ago(time.Minute),
			}
		}
	}
	for name, c := range map[string]struct {
		change change
		ends   string // its summary; empty for no cause
		benign bool
	}{
		"nothing seen":     {func(*evidence.Snapshot) {}, "readiness probe (TCP, port 80)", false},
		"initial delay":    {func(s *evidence.Snapshot) { s.API.Spec.Containers[0].ReadinessProbe.InitialDelaySeconds = 90 }, "readiness probe allows", true},
		"crashed once":     {starting(time.Second), "startup probe allows", true},
		"ran out of tries": {starting(5 * time.Minute), "startup probe (TCP, port 80)", false},
		"another port":     {listens("0.0.0.0:81", evidence.Sockets{Untouched: true}), "nothing listens on that port, but port 81 is open", false},
		"another port so far": {func(s *evidence.Snapshot) {
			starting(time.Second)(s)
			listens("0.0.0.0:81", evidence.Sockets{})(s)
		}, "listens on port 81, and not on the probe's port 80", true},
		"localhost":        {listens("[::1]:80", evidence.Sockets{}), "only on localhost", false},
		"answers badly":    {listens("[::]:80", evidence.Sockets{}), "(TCP, port 80)", false},
		"never reached":    {listens("[::]:80", evidence.Sockets{Untouched: true}), "do not get through", false},
		"dropped of late":  {listens("10.0.0.5:80", evidence.Sockets{SynSent: probedAt}), "do not get through", false},
		"full backlog":     {listens("0.0.0.0:80", evidence.Sockets{SynSent: probedAt, Backlog: 9}), "9 connections unaccepted", false},
		"API is away":      {func(s *evidence.Snapshot) { s.Node.APIStale = true }, "", false},
		"node is NotReady": {func(s *evidence.Snapshot) { s.API.Status.ContainerStatuses[0].Ready = true }, "", false},
	} {
		pod := &corev1.Pod{
			Spec: corev1.PodSpec{Containers: []corev1.Container{{
				Name: "app", Ports: []corev1.ContainerPort{{Name: "web", ContainerPort: 80}},
				ReadinessProbe: &corev1.Probe{
					ProbeHandler:  corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromString("web")}},
					PeriodSeconds: 10, TimeoutSeconds: 1, SuccessThreshold: 1, FailureThreshold: 30,
				},
			}}},
			Status: corev1.PodStatus{
				PodIP: "10.0.0.5",
				Conditions: []corev1.PodCondition{
					{Type: corev1.PodReady, Status: corev1.ConditionFalse},
					{Type: corev1.ContainersReady, Status: corev1.ConditionFalse, LastTransitionTime: ago(time.Hour)},
				},
				ContainerStatuses: []corev1.ContainerStatus{{
					Name: "app", ContainerID: "id", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: ago(time.Minute)}},
				}},
			},
		}
		s := evidence.Snapshot{Subject: evidence.Subject{API: pod}, Node: &evidence.Node{Now: probedAt}}
		c.change(&s)
		got, ok := ExplainAtRest(s)
		if ok != (c.ends != "") || !strings.HasSuffix(got.Summary, c.ends) || got.Is(Benign) != c.benign || ok && got.Command == "" {
			t.Errorf("%s: the cause is %+v", name, got)
		}
	}
}

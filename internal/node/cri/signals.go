package cri

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// otherSignals is for Runtime.OtherSignal. It asks once about each running container of the pods that are being stopped.
func (p *Collector) otherSignals(ctx context.Context, steps []evidence.Snapshot) map[string]bool {
	others, answered := map[string]bool{}, map[string]bool{}
	for _, s := range steps {
		pod := p.latest.Pods[s.Pod.UID]
		if pod == nil || !s.Deleting && !s.Stopping() {
			continue
		}
		for _, c := range pod.Containers {
			other, known := p.signals[c.ID]
			if !known && c.State == evidence.Running {
				annotation := p.latest.Profile().SignalAnnotation
				reply, err := api.NewRuntimeServiceClient(p.conn).ContainerStatus(ctx, &api.ContainerStatusRequest{ContainerId: c.ID, Verbose: annotation != ""})
				other, known = hasOtherSignal(reply, annotation), status.Code(err) != codes.DeadlineExceeded
			}
			if others[c.ID] = other || !known; known {
				answered[c.ID] = other
			}
		}
	}
	p.signals = answered
	return others
}

// hasOtherSignal keeps nothing else of a verbose status, which has the container's environment.
func hasOtherSignal(reply *api.ContainerStatusResponse, annotation string) bool {
	var info struct {
		RuntimeSpec struct{ Annotations map[string]string }
	}
	_ = json.Unmarshal([]byte(reply.GetInfo()["info"]), &info) // A status that is not verbose has none.
	named := strings.TrimPrefix(strings.ToUpper(info.RuntimeSpec.Annotations[annotation]), "SIG")
	signal := reply.GetStatus().GetStopSignal()
	return signal != api.Signal_SIGNAL_RUNTIME_DEFAULT && signal != api.Signal_SIGNAL_SIGTERM || !slices.Contains([]string{"", "TERM", "15"}, named)
}

package kube

import (
	"context"
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// Lease reads the node's Lease. It takes JSON, so that the Lease's API group need not be linked in.
func (l *Link) Lease(ctx context.Context) (evidence.Lease, error) {
	client, err := l.Client()
	if err != nil {
		return evidence.Lease{}, err
	}
	body, err := client.rest.Get().AbsPath("/apis/coordination.k8s.io/v1").Namespace(corev1.NamespaceNodeLease).
		Resource("leases").Name(client.node).SetHeader("Accept", runtime.ContentTypeJSON).Timeout(requestLimit).DoRaw(ctx)
	if err != nil {
		return evidence.Lease{}, err
	}
	var lease struct {
		Spec struct {
			Renewed time.Time `json:"renewTime"`
			Seconds int32     `json:"leaseDurationSeconds"`
		} `json:"spec"`
	}
	if err := json.Unmarshal(body, &lease); err != nil {
		return evidence.Lease{}, err
	}
	// The kubelet renews it four times in its duration.
	return evidence.Lease{Name: client.node, Renewed: lease.Spec.Renewed, Interval: time.Duration(lease.Spec.Seconds) * time.Second / 4}, nil
}

package cri

import (
	"cmp"
	"context"
	"time"

	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/redact"
)

const (
	// statusGap is how often the kubelet itself calls Status.
	statusGap = 5 * time.Second
	// statusWait is how long the lists wait for Status.
	statusWait = 200 * time.Millisecond
)

// network follows the runtime's view of the pod network. For Status, containerd takes the lock of its CNI library and
// runs the plugins, even after its caller has left. So a call is never cancelled, and only one runs at a time.
type network struct {
	status try.One[runtimeStatus]
	gap    time.Duration
}

type runtimeStatus struct {
	// problem is the reason for which the network is not ready.
	problem string
	layout  evidence.Layout
}

func (n *network) latest(client api.RuntimeServiceClient) runtimeStatus {
	if time.Since(n.status.Began()) >= n.gap {
		n.status.Start(nil, func() runtimeStatus { return askStatus(client) })
	}
	try.WaitAll(context.Background(), statusWait-time.Since(n.status.Began()), &n.status)
	state, _ := n.status.Latest()
	return state
}

func askStatus(client api.RuntimeServiceClient) runtimeStatus {
	state, _ := client.Status(context.Background(), &api.StatusRequest{Verbose: true})
	found := runtimeStatus{layout: layoutIn(state.GetInfo())}
	for _, c := range state.GetStatus().GetConditions() {
		if c.GetType() == api.NetworkReady && !c.GetStatus() {
			found.problem = redact.Error(cmp.Or(c.GetMessage(), c.GetReason(), "NetworkReady is false"))
		}
	}
	return found
}

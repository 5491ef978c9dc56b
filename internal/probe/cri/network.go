package cri

import (
	"cmp"
	"context"
	"time"

	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/safetext"
)

const (
	// statusGap is the kubelet's own.
	statusGap = 5 * time.Second
	// statusWait is how long the lists wait for Status.
	statusWait = 200 * time.Millisecond
)

// network follows the runtime's view of the pod network. For Status, containerd takes the lock of its CNI library and
// runs the plugins, and goes on with that when its caller has left. So a try is never given up, and none is added.
type network struct {
	try    chan string // nil when none is outstanding
	asked  time.Time
	latest string
}

// problem returns the latest reason for which the network was not ready.
func (n *network) problem(ctx context.Context, client api.RuntimeServiceClient) string {
	if n.try == nil && time.Since(n.asked) >= statusGap {
		try := make(chan string, 1)
		n.try, n.asked = try, time.Now()
		go func() { try <- askNetwork(ctx, client) }()
	}
	if n.try == nil {
		return n.latest
	}
	// A try that is long outstanding is waited for no more, but for the instant that takes its answer.
	select {
	case n.latest = <-n.try:
		n.try = nil
	case <-time.After(max(statusWait-time.Since(n.asked), time.Millisecond)):
	}
	return n.latest
}

func askNetwork(ctx context.Context, client api.RuntimeServiceClient) string {
	state, _ := client.Status(ctx, &api.StatusRequest{})
	for _, c := range state.GetStatus().GetConditions() {
		if c.GetType() == api.NetworkReady && !c.GetStatus() {
			return safetext.Message(cmp.Or(c.GetMessage(), c.GetReason(), "NetworkReady is false"))
		}
	}
	return ""
}

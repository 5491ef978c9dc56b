package cri

import (
	"context"
	"time"

	events "github.com/containerd/containerd/api/services/events/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
)

// eventFilter leaves out the events of exec processes, which each exec probe would cause.
const eventFilter = `namespace=="k8s.io",topic~="^/(containers/(create|delete)|tasks/(start|delete))$"`

// FollowEvents calls changed when a container is made, starts, ends or is removed, and when the runtime goes away. It
// returns when ctx ends, or at once if the runtime is not containerd.
//
// The CRI's own stream of events will not do: containerd 1.7 gives each event to only one of its readers, so crilens
// would take them from the kubelet.
func FollowEvents(ctx context.Context, endpoint string, changed func()) {
	const connectLimit, retry, maxEvent = 2 * time.Second, 2 * time.Second, 1 << 20
	conn := socket.GRPC(endpoint, connectLimit, maxEvent)
	defer conn.Close()
	for ; ctx.Err() == nil; try.Pause(ctx, retry) {
		stream, err := events.NewEventsClient(conn).Subscribe(ctx, &events.SubscribeRequest{Filters: []string{eventFilter}})
		for err == nil {
			_, err = stream.Recv()
			changed()
		}
		if status.Code(err) == codes.Unimplemented {
			return
		}
	}
}

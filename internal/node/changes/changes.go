// Package changes hears from containerd when a container is made, starts, ends or is removed. Where the kubelet's calls
// are not seen, that is the moment to list the runtime again.
//
// The CRI's own stream of events will not do: containerd 1.7 gives each event to only one of its readers, so crilens
// would take them from the kubelet.
package changes

import (
	"context"
	"time"

	events "github.com/containerd/containerd/api/services/events/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
)

// filter leaves out the events of exec processes, which each exec probe would cause.
const filter = `namespace=="k8s.io",topic~="^/(containers/(create|delete)|tasks/(start|delete))$"`

const (
	connectLimit, retry = 2 * time.Second, 2 * time.Second
	maxEvent            = 1 << 20
)

// Follow calls changed after each event, and when the runtime goes away. It returns when ctx ends, or at once if the
// runtime is not containerd.
func Follow(ctx context.Context, endpoint string, changed func()) error {
	conn, err := socket.GRPC(endpoint, connectLimit, maxEvent)
	if err != nil {
		return err
	}
	defer conn.Close()
	for ; ctx.Err() == nil; try.Pause(ctx, retry) {
		stream, err := events.NewEventsClient(conn).Subscribe(ctx, &events.SubscribeRequest{Filters: []string{filter}})
		for err == nil {
			_, err = stream.Recv()
			changed()
		}
		if status.Code(err) == codes.Unimplemented {
			break
		}
	}
	return nil
}

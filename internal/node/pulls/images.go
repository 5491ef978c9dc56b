package pulls

import (
	"context"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// askAgainAfter spaces the questions about one image, so that on a node with very many each gets its turn.
const askAgainAfter = 1500 * time.Millisecond

// images remembers which images the node lacks.
type images map[string]answer

type answer struct {
	lacking bool
	at      time.Time
}

// unmet drops the waiters that need no pull, and those of which that is not known.
func (im images) unmet(ctx context.Context, conn grpc.ClientConnInterface, now time.Time, waiters []*waiter, transfers []*transfer) []*waiter {
	client := cri.NewImageServiceClient(conn)
	maps.DeleteFunc(im, func(_ string, a answer) bool { return now.Sub(a.at).Abs() > staleAfter })

	var names []string
	count := map[waiterKind]int{}
	for _, w := range waiters {
		count[w.kind]++
		for _, n := range w.needs {
			names = append(names, n.image)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	slices.SortStableFunc(names, func(a, b string) int { return im[a].at.Compare(im[b].at) })
	for _, name := range names {
		if ctx.Err() != nil || now.Sub(im[name].at) < askAgainAfter {
			break
		}
		if reply, err := client.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: name}}); err == nil {
			im[name] = answer{lacking: reply.GetImage() == nil, at: now}
		}
	}
	noPause := count[inSandbox] > 0 && len(transfers) > count[inCall] && lacksPause(ctx, client)

	return slices.DeleteFunc(waiters, func(w *waiter) bool {
		if w.lacking = w.kind == inSandbox && noPause; len(w.needs) == 0 {
			return false
		}
		for i, n := range w.needs {
			answer, known := im[n.image]
			if !known && !n.always {
				w.needs = w.needs[:i] // the kubelet may not have got past this one
				break
			}
			w.needs[i].lacking = answer.lacking
		}
		return !w.pickImage(transfers)
	})
}

// lacksPause reports whether the node has nothing that could be its sandbox image. containerd 2 does not say which
// image that is, but it pins it.
func lacksPause(ctx context.Context, client cri.ImageServiceClient) bool {
	reply, err := client.ListImages(ctx, &cri.ListImagesRequest{})
	return err == nil && !slices.ContainsFunc(reply.GetImages(), func(image *cri.Image) bool {
		return image.GetPinned() || slices.ContainsFunc(image.GetRepoTags(), namedPause)
	})
}

func namedPause(image string) bool { return strings.HasPrefix(path.Base(image), "pause") }

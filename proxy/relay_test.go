package proxy

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/step"
)

func TestImageCallsGoToTheirOwnEndpoint(t *testing.T) {
	images := startRuntime(t, filepath.Join(socketDir(t), "image.sock"), answer([]byte("images")))
	apart, together := newRig(t, Options{Image: images.path}, answer([]byte("runtime"))), newRig(t, Options{}, answer([]byte("runtime")))
	for method, want := range map[string]string{
		imageService + "PullImage": "images", imageService + "PinImage": "images", "/runtime.v2.ImageService/ListImages": "images",
		runtimeService + "Version": "runtime", futureMethod: "runtime",
	} {
		if got := apart.call(t.Context(), method, nil); string(got.reply) != want {
			t.Errorf("%s was answered by %q, not %q: %v", method, got.reply, want, got.err)
		}
		if got := together.call(t.Context(), method, nil); string(got.reply) != "runtime" {
			t.Errorf("with one endpoint, %s was answered by %q: %v", method, got.reply, got.err)
		}
	}
	images.server.Stop()
	must(t, apart.call(t.Context(), runtimeService+"Version", nil).err)
}

func TestRuntimeAwayAndBack(t *testing.T) {
	onEachPath(t, func(t *testing.T, method string) {
		path := filepath.Join(socketDir(t), "runtime.sock")
		r := newRig(t, Options{Runtime: path}, nil)
		for range 2 {
			// The call has no deadline, so a relay that waited for the runtime would never answer.
			eventually(t, "a call fails naming the runtime's socket", func() bool {
				err := receive(t, "a refusal", r.start(t.Context(), method, nil)).err
				if status.Code(err) != codes.Unavailable {
					t.Fatalf("with the runtime away: %v", err)
				}
				return strings.Contains(err.Error(), path)
			})

			calls := make(chan held, 1)
			runtime := startRuntime(t, path, hold(calls))
			// It is the very next call that must arrive: a kubelet exits if its first one fails.
			done := r.start(t.Context(), method, nil)
			select {
			case <-calls:
			case got := <-done:
				t.Fatalf("with the runtime back: %v", got.err)
			}
			runtime.server.Stop()
			if err := receive(t, "the end of the call in flight", done).err; status.Code(err) != codes.Unavailable {
				t.Fatalf("when the runtime went away: %v", err)
			}
		}
	})
}

func TestNewNeedsAnEndpoint(t *testing.T) {
	if _, err := New(Options{}); err == nil || !strings.Contains(err.Error(), "no runtime endpoint") {
		t.Errorf("got %v", err)
	}
}

func TestPingTellsARelayFromARuntime(t *testing.T) {
	r := newRig(t, Options{}, answer([]byte("containerd")))
	if _, err := Ping(t.Context(), r.runtime.path); err == nil {
		t.Error("the runtime passed for a relay")
	}
	r.runtime.server.Stop()
	if pid, err := Ping(t.Context(), r.socket); pid != os.Getpid() {
		t.Errorf("with the runtime away: PID %d, error %v", pid, err)
	}
}

func TestTheFeedSaysWhoIsConnected(t *testing.T) {
	r := newRig(t, Options{}, echo)
	must(t, r.call(t.Context(), paths["poll"], nil).err)
	if peers := r.read(t).Peers; !slices.Equal(peers, []int{os.Getpid()}) {
		t.Errorf("the peers are %v", peers)
	}
	must(t, r.Close())
	eventually(t, "the peer is gone", func() bool { return len(r.read(t).Peers) == 0 })
}

func TestAnObserverThatStopsReadingHoldsUpNoCall(t *testing.T) {
	r := newRig(t, Options{}, echo)
	must(t, r.call(t.Context(), paths["lifecycle"], nil).err)
	conn, err := net.Dial("unix", filepath.Join(filepath.Dir(r.socket), "feed.sock"))
	must(t, err)
	defer conn.Close()
	// The answers to these are far more than a socket holds.
	_, err = conn.Write([]byte(strings.Repeat(`{"version":1}`+"\n", 4000)))
	must(t, err)
	for range 200 {
		must(t, receive(t, "an answer", r.start(t.Context(), paths["lifecycle"], nil)).err)
	}
}

func TestDrainWaitsForCallsAndEndsEventStreams(t *testing.T) {
	calls := make(chan held, 1)
	r := newRig(t, Options{}, hold(calls))
	sandbox := r.start(t.Context(), runtimeService+"RunPodSandbox", encode(t, &cri.RunPodSandboxRequest{Config: webPod}))
	call := receive(t, "the call", calls)
	var streams []<-chan result
	for _, method := range []string{paths["stream"], runtimeService + "WatchPods"} {
		streams = append(streams, r.start(t.Context(), method, nil))
		receive(t, "the stream", calls)
	}
	if lines := r.relay.Calls(); len(lines) != 1 || !strings.HasPrefix(lines[0], "RunPodSandbox of shop/web-0 (") {
		t.Errorf("Drain would wait for %q", lines)
	}

	drained := make(chan error, 1)
	go func() { drained <- r.relay.Drain(t.Context()) }()
	for _, stream := range streams {
		if err := receive(t, "the end of an event stream", stream).err; status.Code(err) != codes.Unavailable {
			t.Errorf("an event stream ended with %v", err)
		}
	}
	eventually(t, "the caller is told to reconnect", func() bool { return r.GetState() != connectivity.Ready })
	if err := receive(t, "a refusal", r.start(t.Context(), paths["poll"], nil)).err; status.Code(err) != codes.Unavailable {
		t.Errorf("a new call got %v", err)
	}
	if len(drained) > 0 {
		t.Fatal("Drain returned with a call in flight")
	}
	call.finish <- echo
	must(t, receive(t, "the answer", sandbox).err)
	must(t, receive(t, "the drain", drained))
}

// The kubelet takes Canceled for its own doing, and so would the observer.
func TestCloseFailsWhatDrainLeftAsUnavailable(t *testing.T) {
	for _, method := range []string{paths["lifecycle"], futureMethod} {
		calls := make(chan held, 1)
		r := newRig(t, Options{}, hold(calls))
		done := r.start(t.Context(), method, nil)
		call := receive(t, "the call", calls)

		ctx, cancel := context.WithTimeout(t.Context(), 2*handshakeTime)
		err := r.relay.Drain(ctx)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || call.ctx.Err() != nil {
			t.Fatalf("Drain returned %v, and left the call with %v", err, call.ctx.Err())
		}
		r.relay.Close()
		if err := receive(t, "the end of the call", done).err; status.Code(err) != codes.Unavailable {
			t.Errorf("%s ended with %v", method, err)
		}
		receive(t, "the runtime to be told", call.ctx.Done())
	}
}

func TestQuickPollsAreOnlyCounted(t *testing.T) {
	r := newRig(t, Options{}, echo)
	// A poll that a loaded machine makes slow is listed instead.
	eventually(t, "a poll is counted", func() bool {
		must(t, r.call(t.Context(), runtimeService+"ListPodSandbox", nil).err)
		b := r.read(t)
		return len(b.Changes) == 0 && len(b.Tallies) == 1 && b.Tallies[0].Method == step.ListPodSandbox && !b.Relist.IsZero()
	})
}

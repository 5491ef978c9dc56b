package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/step"
)

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// crosses requires that request reaches the runtime, and reply the caller, byte for byte.
func (r *rig) crosses(t *testing.T, method string, request, reply []byte) {
	t.Helper()
	r.runtime.set(func(s grpc.ServerStream, got []byte) error {
		if called, _ := grpc.MethodFromServerStream(s); called != method || !bytes.Equal(got, request) {
			return fmt.Errorf("the runtime got other bytes, %d for %s", len(got), called)
		}
		return s.SendMsg(reply)
	})
	if got := r.call(t.Context(), method, request); got.err != nil || !bytes.Equal(got.reply, reply) {
		t.Fatalf("%s: sent %d bytes; got %d, not the runtime's %d; error: %v", method, len(request), len(got.reply), len(reply), got.err)
	}
}

// asDirectly requires that a caller cannot tell the relay from the runtime.
func (r *rig) asDirectly(t *testing.T, method string, options ...grpc.CallOption) result {
	t.Helper()
	want, got := r.direct.call(t.Context(), method, nil, options...), r.call(t.Context(), method, nil, options...)
	if !proto.Equal(status.Convert(got.err).Proto(), status.Convert(want.err).Proto()) {
		t.Errorf("status %v; directly it is %v", status.Convert(got.err).Proto(), status.Convert(want.err).Proto())
	}
	if !reflect.DeepEqual(got.header, want.header) || !reflect.DeepEqual(got.trailer, want.trailer) {
		t.Errorf("header %q and trailer %q; directly they are %q and %q", got.header, got.trailer, want.header, want.trailer)
	}
	return got
}

func TestUnknownFieldsCross(t *testing.T) {
	r := newRig(t, Options{Trace: true}, nil)
	future := protowire.AppendString(protowire.AppendTag(nil, 9999, protowire.BytesType), "from a later release")
	// A field that comes first although its number is the highest would not survive being decoded and encoded.
	request := append(bytes.Clone(future), encode(t, &cri.RunPodSandboxRequest{Config: webPod})...)
	reply := append(bytes.Clone(future), encode(t, &cri.RunPodSandboxResponse{PodSandboxId: "s1"})...)
	r.crosses(t, runtimeService+"RunPodSandbox", request, reply)
	if call := r.nextEnded(t); call.Target.Pod != "web-0" || call.End.Made != "s1" {
		t.Errorf("the known fields were read as %+v and %+v", call.Target, call.End)
	}
}

func TestUnknownMethodsCrossUnderOneName(t *testing.T) {
	for _, method := range []string{futureMethod, "/runtime.v2.RuntimeService/Version", "/containerd.services.version.v1.Version/Version"} {
		r := newRig(t, Options{}, nil)
		if _, call := r.observe(t.Context(), t, method, nil, echo); call.Method != step.Other || call.FullMethod != method {
			t.Errorf("%s is listed as %s, %s", method, call.Method, call.FullMethod)
		}
		r.crosses(t, method, noise(1, 100), noise(2, 100))
	}
}

func TestMalformedMessagesCross(t *testing.T) {
	r := newRig(t, Options{Trace: true}, nil)
	for method := range knownMethods {
		for _, message := range malformed {
			r.crosses(t, method, message, message)
		}
	}
}

func TestLargeMessagesCross(t *testing.T) {
	r := newRig(t, Options{}, nil)
	request, reply := noise(1, 16<<20+1), noise(2, 16<<20+1)
	for _, method := range []string{runtimeService + "CreateContainer", futureMethod} {
		r.crosses(t, method, request, reply)
	}
}

func TestOversizeMessagesAreRefused(t *testing.T) {
	oversize := make([]byte, maxMessage+1)
	r := newRig(t, Options{}, nil)
	for _, method := range []string{paths["poll"], futureMethod} {
		r.runtime.set(answer(oversize))
		for direction, request := range map[string][]byte{"request": oversize, "reply": nil} {
			s := status.Convert(r.call(t.Context(), method, request).err)
			if sizes := fmt.Sprintf("(%d vs. %d)", len(oversize), maxMessage); s.Code() != codes.ResourceExhausted || !strings.Contains(s.Message(), sizes) {
				t.Errorf("%s with an oversize %s: %v", method, direction, s)
			}
		}
		r.crosses(t, method, []byte("the connection"), []byte("still works"))
	}
}

// The relay's buffers come from a pool. One that is freed too early shows up in another call.
func TestConcurrentCallsKeepTheirOwnBytes(t *testing.T) {
	r := newRig(t, Options{}, echo)
	var callers sync.WaitGroup
	for _, method := range paths {
		for range 4 {
			callers.Go(func() {
				for size := 1; size < 1<<20; size *= 3 {
					request := noise(byte(rand.Int()), size)
					if got := r.call(t.Context(), method, request); got.err != nil || !bytes.Equal(got.reply, request) {
						t.Errorf("%s: %d bytes came back changed: %v", method, size, got.err)
					}
				}
			})
		}
	}
	callers.Wait()
}

func TestStreamsCrossMessageByMessage(t *testing.T) {
	r := newRig(t, Options{}, func(s grpc.ServerStream, request []byte) error {
		for {
			if err := s.SendMsg(request); err != nil {
				return err
			}
			if err := s.RecvMsg(&request); errors.Is(err, io.EOF) {
				return s.SendMsg([]byte("after the half-close"))
			} else if err != nil {
				return err
			}
		}
	})
	for _, method := range []string{paths["stream"], futureMethod} {
		s := r.stream(t, method)
		var got []byte
		for _, size := range []int{10, 0, 100_000} {
			must(t, s.SendMsg(noise(1, size)))
			if must(t, s.RecvMsg(&got)); !bytes.Equal(got, noise(1, size)) {
				t.Fatalf("%s: a message of %d bytes came back changed", method, size)
			}
		}
		must(t, s.CloseSend())
		if must(t, s.RecvMsg(&got)); string(got) != "after the half-close" {
			t.Errorf("%s: the last message is %q", method, got)
		}
		if err := s.RecvMsg(&got); !errors.Is(err, io.EOF) {
			t.Errorf("%s ended with %v", method, err)
		}
	}
}

func TestAStreamsHeaderDoesNotWaitForAMessage(t *testing.T) {
	r := newRig(t, Options{}, func(s grpc.ServerStream, _ []byte) error {
		_ = s.SendHeader(metadata.Pairs("early", "yes"))
		<-s.Context().Done()
		return nil
	})
	s := r.stream(t, paths["stream"])
	must(t, s.SendMsg([]byte{}))
	if header, err := s.Header(); len(header["early"]) != 1 {
		t.Errorf("header %v, error %v", header, err)
	}
}

func TestMetadataCrosses(t *testing.T) {
	onEachPath(t, func(t *testing.T, method string) {
		seen := make(chan metadata.MD, 1)
		r := newRig(t, Options{Trace: true}, func(s grpc.ServerStream, _ []byte) error {
			md, _ := metadata.FromIncomingContext(s.Context())
			delete(md, "user-agent") // it names the connection's client
			seen <- md
			return s.SendMsg([]byte{})
		})
		ctx := metadata.AppendToOutgoingContext(t.Context(), "twice", "b", "twice", "a", "empty", "", "raw-bin", "\x00\xff\n")
		for _, options := range [][]grpc.CallOption{nil, {grpc.CallAuthority("node-7"), grpc.CallContentSubtype("proto")}} {
			must(t, r.direct.call(ctx, method, nil, options...).err)
			want := <-seen
			must(t, r.call(ctx, method, nil, options...).err)
			if got := <-seen; !reflect.DeepEqual(got, want) || len(got["twice"]) != 2 {
				t.Errorf("the runtime got %q; directly it gets %q", got, want)
			}
		}
	})
}

func TestHeadersAndTrailersCross(t *testing.T) {
	onEachPath(t, func(t *testing.T, method string) {
		r := newRig(t, Options{}, nil)
		for _, header := range []metadata.MD{nil, metadata.Pairs("h", "2", "h", "1", "h-bin", "\xff")} {
			for _, end := range []handler{echo, fail(status.Error(codes.NotFound, "no"))} {
				r.runtime.set(func(s grpc.ServerStream, request []byte) error {
					_ = s.SetHeader(header)
					s.SetTrailer(metadata.Pairs("t", "2", "t", "1", "t-bin", "\x00"))
					return end(s, request)
				})
				if got := r.asDirectly(t, method); len(got.header["h"]) != len(header["h"]) || len(got.trailer["t"]) != 2 {
					t.Errorf("header %q, trailer %q", got.header, got.trailer)
				}
			}
		}
	})
}

func TestStatusesCross(t *testing.T) {
	detailed, err := status.New(codes.FailedPrecondition, "with details").WithDetails(webPod.Metadata, &cri.ImageSpec{Image: "app"})
	must(t, err)
	statuses := []*status.Status{detailed, status.New(99, "a code from the future")}
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		statuses = append(statuses, status.New(code, "RegistryUnavailable: "+code.String()))
	}
	for _, text := range []string{"", " 100% \"quoted\"\n\x1b[31m größer ", "https://user:pass@registry/?token=1", strings.Repeat("long ", 20_000)} {
		statuses = append(statuses, status.New(codes.Unknown, text))
	}
	onEachPath(t, func(t *testing.T, method string) {
		r := newRig(t, Options{}, nil)
		for _, want := range statuses {
			r.runtime.set(fail(want.Err()))
			if got := status.Convert(r.asDirectly(t, method).err); !proto.Equal(got.Proto(), want.Proto()) {
				t.Errorf("got %.200v, want %.200v", got, want)
			}
		}
	})
}

func TestDeadlinesCross(t *testing.T) {
	onEachPath(t, func(t *testing.T, method string) {
		calls := make(chan held, 1)
		r := newRig(t, Options{}, hold(calls))
		r.start(t.Context(), method, nil)
		if deadline, ok := receive(t, "the call", calls).ctx.Deadline(); ok {
			t.Errorf("a call with no deadline got %v", deadline)
		}

		began := time.Now()
		ctx, cancel := context.WithDeadline(t.Context(), began.Add(time.Hour))
		defer cancel()
		r.start(ctx, method, nil)
		// A deadline travels as the time that is left, rounded up, so each hop adds its transit.
		deadline, _ := receive(t, "the call", calls).ctx.Deadline()
		if late := deadline.Sub(began) - time.Hour; late < 0 || late > time.Since(began)+2*time.Millisecond {
			t.Errorf("the runtime's deadline is %v after the caller's", late)
		}
	})
}

// announced has a deadline that the caller sends, and leaves to the relay to act on.
type announced struct {
	context.Context
	deadline time.Time
}

func (a announced) Deadline() (time.Time, bool) { return a.deadline, true }

func TestACallerThatLeavesAtItsDeadlineHasTimedOut(t *testing.T) {
	left, cancel := context.WithCancel(t.Context())
	cancel()
	for ahead, want := range map[time.Duration]step.Outcome{deadlineSkew / 2: step.Timeout, time.Hour: step.Canceled} {
		if end := endOf(announced{left, time.Now().Add(ahead)}, nil, false); end.Outcome != want {
			t.Errorf("%v before the relay's deadline: %+v", ahead, end)
		}
	}
}

func TestAPassedDeadlineIsATimeout(t *testing.T) {
	onEachPath(t, func(t *testing.T, method string) {
		calls := make(chan held, 16)
		r := newRig(t, Options{}, hold(calls))
		// On a loaded machine a short deadline can pass before the call has arrived.
		for limit := 100 * time.Millisecond; len(calls) == 0 && limit < patience; limit *= 2 {
			if err := r.call(announced{t.Context(), time.Now().Add(limit)}, method, nil).err; status.Code(err) != codes.DeadlineExceeded {
				t.Fatalf("the caller got %v", err)
			}
		}
		receive(t, "the runtime to be told", receive(t, "the call", calls).ctx.Done())
		if end := r.nextEnded(t).End; end.Outcome != step.Timeout {
			t.Errorf("the end is %+v", end)
		}
	})
}

func TestCancellationCrosses(t *testing.T) {
	onEachPath(t, func(t *testing.T, method string) {
		calls := make(chan held, 1)
		r := newRig(t, Options{}, hold(calls))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		for _, leave := range []func(){cancel, func() { _ = r.Close() }} {
			r.start(ctx, method, nil)
			call := receive(t, "the call", calls)
			r.inFlight(t)
			leave()
			receive(t, "the runtime to be told", call.ctx.Done())
			if end := r.nextEnded(t).End; end.Outcome != step.Canceled {
				t.Errorf("the end is %+v", end)
			}
			ctx = t.Context()
		}
	})
}

func TestHungCallsHoldUpNoOther(t *testing.T) {
	const hung = 20 * workers
	calls := make(chan held, hung)
	r := newRig(t, Options{}, hold(calls))
	for range hung {
		r.start(t.Context(), paths["lifecycle"], nil)
		receive(t, "a call", calls)
	}
	r.crosses(t, paths["poll"], nil, []byte("ready"))
}

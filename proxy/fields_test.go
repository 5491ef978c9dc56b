package proxy

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/lru"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/traceid"
	"github.com/crilens/crilens/internal/text/safetext"
)

const webUID = "0b9d6a52-7c1e-4f0a-9a55-3d2f8e6c1b47"

var (
	webPod = &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Namespace: "shop", Name: "web-0", Uid: webUID},
		Labels:   map[string]string{"tier": "web"},
	}
	malformed = [][]byte{
		{0xff},                               // a tag that never ends
		{0x0a, 0x7f, 'x'},                    // a field longer than its message
		{0x0a, 0x02, 0xc3, 0x28},             // a string that is not UTF-8
		{0x00, 0x00},                         // field number zero
		{0x0a, 0xff, 0xff, 0xff, 0xff, 0x0f}, // a length of 4 GiB
		bytes.Repeat([]byte{0x7b}, 20_000),   // groups nested without end
	}
)

func createApp(attempt uint32) *cri.CreateContainerRequest {
	return &cri.CreateContainerRequest{PodSandboxId: "s1", SandboxConfig: webPod, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "app", Attempt: attempt}, Annotations: map[string]string{preStopAnnotation: "{}"},
	}}
}

// methodFor returns the method that takes such a request.
func methodFor(request proto.Message) string {
	name := strings.TrimSuffix(string(request.ProtoReflect().Descriptor().Name()), "Request")
	if _, ok := knownMethods[imageService+name]; ok {
		return imageService + name
	}
	return runtimeService + name
}

func (r *rig) exchange(t *testing.T, request, reply proto.Message) step.Call {
	t.Helper()
	got, call := r.observe(t.Context(), t, methodFor(request), encode(t, request), answer(encode(t, reply)))
	must(t, got.err)
	return call
}

func TestCallsAreTiedToTheirPod(t *testing.T) {
	pod := step.Target{Namespace: "shop", Pod: "web-0", UID: webUID}
	with := func(t step.Target, change func(*step.Target)) step.Target {
		change(&t)
		return t
	}
	sandbox := with(pod, func(t *step.Target) { t.SandboxID = "s1" })
	unmade := with(sandbox, func(t *step.Target) { t.Container, t.Attempt, t.HasPreStop = "app", 2, true })
	app := with(unmade, func(t *step.Target) { t.ContainerID = "c1" })

	r := newRig(t, Options{}, nil)
	for _, c := range []struct {
		request, reply proto.Message
		want           step.Target
	}{
		{&cri.RunPodSandboxRequest{Config: webPod, RuntimeHandler: "kata"}, &cri.RunPodSandboxResponse{PodSandboxId: "s1"},
			with(pod, func(t *step.Target) { t.Handler, t.Labels = "kata", webPod.Labels })},
		{&cri.PullImageRequest{SandboxConfig: webPod, Image: &cri.ImageSpec{Image: "app:1"}}, nil, with(pod, func(t *step.Target) { t.Image = "app:1" })},
		{createApp(2), &cri.CreateContainerResponse{ContainerId: "c1"}, unmade},
		{&cri.StartContainerRequest{ContainerId: "c1"}, nil, app},
		{&cri.StartContainerRequest{ContainerId: "older"}, nil, step.Target{ContainerID: "older"}},
		{&cri.ContainerStatusRequest{ContainerId: "c1", Verbose: true}, nil, app},
		{&cri.ContainerStatsRequest{ContainerId: "c1"}, nil, app},
		{&cri.UpdateContainerResourcesRequest{ContainerId: "c1"}, nil, app},
		{&cri.ReopenContainerLogRequest{ContainerId: "c1"}, nil, app},
		{&cri.CheckpointContainerRequest{ContainerId: "c1"}, nil, app},
		{&cri.ExecRequest{ContainerId: "c1", Cmd: []string{"sh"}}, nil, app},
		{&cri.AttachRequest{ContainerId: "c1"}, nil, app},
		{&cri.ExecSyncRequest{ContainerId: "c1", Cmd: []string{"/bin/check", "--all"}, Timeout: 3}, nil,
			with(app, func(t *step.Target) { t.Executable, t.Granted = "check", 3*time.Second })},
		{&cri.StopContainerRequest{ContainerId: "c1", Timeout: math.MaxInt64}, nil, with(app, func(t *step.Target) { t.Granted = math.MaxInt32 * time.Second })},
		{&cri.RemoveContainerRequest{ContainerId: "c1"}, nil, app},
		{&cri.ContainerStatusRequest{ContainerId: "c1"}, nil, step.Target{ContainerID: "c1"}},
		{&cri.PodSandboxStatusRequest{PodSandboxId: "s1"}, nil, sandbox},
		{&cri.PodSandboxStatsRequest{PodSandboxId: "s1"}, nil, sandbox},
		{&cri.UpdatePodSandboxResourcesRequest{PodSandboxId: "s1"}, nil, sandbox},
		{&cri.PortForwardRequest{PodSandboxId: "s1"}, nil, sandbox},
		{&cri.StopPodSandboxRequest{PodSandboxId: "s1"}, nil, sandbox},
		{&cri.RemovePodSandboxRequest{PodSandboxId: "s1"}, nil, sandbox},
		{&cri.PodSandboxStatusRequest{PodSandboxId: "s1"}, nil, step.Target{SandboxID: "s1"}},
	} {
		if got := r.exchange(t, c.request, c.reply).Target; !reflect.DeepEqual(got, &c.want) {
			t.Errorf("%s is about %+v, want %+v", methodFor(c.request), got, c.want)
		}
	}
}

func TestAHooksExitCodeIsReadHoweverMuchItPrints(t *testing.T) {
	r := newRig(t, Options{}, nil)
	for _, printed := range []int{0, maxDecoded + 1} {
		call := r.exchange(t, &cri.ExecSyncRequest{ContainerId: "c1"}, &cri.ExecSyncResponse{Stdout: make([]byte, printed), ExitCode: 3})
		if call.End.ExitCode != 3 {
			t.Errorf("after %d bytes of output the end is %+v", printed, call.End)
		}
	}
}

func TestOwnersForgetOnlyWhatIsUnused(t *testing.T) {
	o := owners{lru.New(maxOwners)}
	o.add("used", &step.Target{Pod: "web-0"})
	for i := range 3 * maxOwners {
		o.add(fmt.Sprint(i), &step.Target{Pod: "leaked"})
		if i%1000 == 0 && o.container("used").Pod != "web-0" {
			t.Fatalf("an ID in use was forgotten after %d others", i)
		}
	}
	if kept := o.Len(); kept > maxOwners || o.container("0").Pod != "" {
		t.Errorf("%d IDs are kept", kept)
	}
}

func TestTraceparent(t *testing.T) {
	const sampled, unsampled = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00"
	r := newRig(t, Options{}, nil)
	r.exchange(t, createApp(0), &cri.CreateContainerResponse{ContainerId: "c1"})
	start, sandbox := traceid.Start(webUID), &cri.RunPodSandboxRequest{Config: webPod}
	for name, c := range map[string]struct {
		off     bool
		request proto.Message
		given   []string
		trace   traceid.Trace // zero if the header must cross as it came
	}{
		"tracing is off":     {off: true, request: sandbox},
		"off, with a header": {off: true, request: sandbox, given: []string{unsampled}},
		"a start":            {request: sandbox, trace: start},
		"by container ID":    {request: &cri.StartContainerRequest{ContainerId: "c1"}, trace: start},
		"a restart":          {request: createApp(3), trace: traceid.Restart(webUID, "app", 3)},
		"a stop":             {request: &cri.StopContainerRequest{ContainerId: "c1"}, trace: traceid.Termination(webUID)},
		"a sampled caller":   {request: sandbox, given: []string{sampled}},
		"an unsampled one":   {request: sandbox, given: []string{unsampled}, trace: start},
		"a broken header":    {request: sandbox, given: []string{"00-x"}, trace: start},
		"a poll":             {request: &cri.ContainerStatusRequest{ContainerId: "c1"}, given: []string{unsampled}},
		"a probe":            {request: &cri.ExecSyncRequest{ContainerId: "c1", Timeout: 1}},
		"an unknown pod":     {request: &cri.StartContainerRequest{ContainerId: "older"}},
	} {
		r.relay.SetTrace(!c.off)
		ctx := metadata.NewOutgoingContext(t.Context(), metadata.MD{"traceparent": c.given})
		got, call := r.observe(ctx, t, methodFor(c.request), encode(t, c.request), func(s grpc.ServerStream, _ []byte) error {
			_ = s.SetHeader(metadata.MD{"seen": metadata.ValueFromIncomingContext(s.Context(), "traceparent")})
			return s.SendMsg([]byte{})
		})
		want := c.given
		if c.trace != (traceid.Trace{}) {
			want = []string{fmt.Sprintf("00-%s-%x-01", c.trace, call.Target.Span.Span[:])}
		}
		if !slices.Equal(got.header["seen"], want) || call.Target.Span.Trace != c.trace {
			t.Errorf("%s: the runtime got %q, want %q; the feed has %v", name, got.header["seen"], want, call.Target.Span)
		}
		if linked := call.Target.Caller.Traceparent() == sampled; linked != slices.Contains(c.given, sampled) {
			t.Errorf("%s: the feed has the caller %v", name, call.Target.Caller)
		}
	}
}

// FuzzCall sends any bytes through a relay, as any method's request and reply, or has the runtime fail with any text.
func FuzzCall(f *testing.F) {
	methods := append(slices.Sorted(maps.Keys(knownMethods)), futureMethod)
	nasty := "\x1b[2J\u202e\n" + strings.Repeat("é", 2000)
	pod := &cri.PodSandboxConfig{Metadata: &cri.PodSandboxMetadata{Namespace: nasty, Name: nasty, Uid: nasty}, Labels: map[string]string{nasty: nasty}}
	for _, request := range []proto.Message{
		createApp(1),
		&cri.RunPodSandboxRequest{Config: pod, RuntimeHandler: nasty},
		&cri.PullImageRequest{SandboxConfig: pod, Image: &cri.ImageSpec{Image: nasty}, Auth: &cri.AuthConfig{Password: nasty}},
		&cri.CreateContainerRequest{PodSandboxId: nasty, Config: &cri.ContainerConfig{Metadata: &cri.ContainerMetadata{Name: nasty}}},
		&cri.ExecSyncRequest{ContainerId: nasty, Cmd: []string{nasty}, Timeout: math.MinInt64},
		&cri.StartContainerRequest{ContainerId: "c1"},
		&cri.StopPodSandboxRequest{PodSandboxId: nasty},
	} {
		method := uint8(slices.Index(methods, methodFor(request)))
		f.Add(method, encode(f, request), encode(f, &cri.CreateContainerResponse{ContainerId: nasty}), "")
		f.Add(method, encode(f, request), []byte{}, `exec: "`+nasty)
		for _, message := range malformed {
			f.Add(method, message, message, "")
		}
	}

	r := newRig(f, Options{Trace: true}, nil)
	f.Fuzz(func(t *testing.T, method uint8, request, reply []byte, failure string) {
		failure = strings.ToValidUTF8(failure, "?") // gRPC carries no other
		got, call := r.observe(t.Context(), t, methods[int(method)%len(methods)], request, func(s grpc.ServerStream, arrived []byte) error {
			switch {
			case !bytes.Equal(arrived, request):
				return status.Error(codes.DataLoss, "the request was changed")
			case failure != "":
				return status.Error(codes.Unknown, failure)
			}
			return s.SendMsg(reply)
		})
		if status.Convert(got.err).Message() != failure || failure == "" && !bytes.Equal(got.reply, reply) {
			t.Fatalf("the caller got %q and %v", got.reply, got.err)
		}
		texts := []string{call.End.Error, call.End.Made}
		if a := call.Target; a != nil {
			if a.Granted < 0 || len(a.Labels) > maxLabels {
				t.Errorf("the target is %+v", a)
			}
			texts = append(texts, a.Namespace, a.Pod, a.UID, a.SandboxID, a.ContainerID, a.Container, a.Image, a.Handler, a.Executable)
			texts = slices.AppendSeq(slices.AppendSeq(texts, maps.Keys(a.Labels)), maps.Values(a.Labels))
		}
		for _, text := range texts {
			if text != safetext.Message(text) {
				t.Errorf("the feed has unsafe or unbounded text: %.100q", text)
			}
		}
	})
}

package proxy

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/lru"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/traceid"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// maxDecoded is above the size of any pod that the API server stores. Larger messages cross unread.
	maxDecoded = 4 << 20
	maxLabels  = 64

	preStopAnnotation = "io.kubernetes.container.preStopHandler"
)

// decode reports whether m is a T of a size that is worth reading.
func decode[T any, P interface {
	*T
	proto.Message
}](m *message) (P, bool) {
	if m.Len() > maxDecoded {
		return nil, false
	}
	buffer := m.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buffer.Free()
	decoded := P(new(T))
	return decoded, proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(buffer.ReadOnlyData(), decoded) == nil
}

// idOf reads a message's first field as a string. Most calls of an idle node have nothing else in them.
func idOf(m *message) (string, bool) {
	if len(m.BufferSlice) == 1 {
		if rest, first := bytes.CutPrefix(m.BufferSlice[0].ReadOnlyData(), []byte{1<<3 | byte(protowire.BytesType)}); first {
			if id, size := protowire.ConsumeString(rest); size == len(rest) {
				return id, true
			}
		}
	}
	decoded, ok := decode[cri.StartContainerRequest](m)
	return decoded.GetContainerId(), ok
}

// readRequest takes the few harmless fields that say what a call is about. It returns nil for a call about no pod, and
// for one that it cannot read: nothing that goes wrong here may fail the call.
func (r *Relay) readRequest(name step.Name, request *message) *step.Target {
	defer func() { _ = recover() }()
	switch name {
	case step.RunPodSandbox:
		if req, ok := decode[cri.RunPodSandboxRequest](request); ok {
			t := podOf(req.GetConfig())
			t.Attempt = req.GetConfig().GetMetadata().GetAttempt()
			t.Handler, t.Labels = safetext.Name(req.GetRuntimeHandler()), labelsOf(req.GetConfig())
			return t
		}
	case step.PullImage:
		if req, ok := decode[cri.PullImageRequest](request); ok {
			t := podOf(req.GetSandboxConfig())
			t.Image = redact.Image(req.GetImage().GetImage())
			return t
		}
	case step.CreateContainer:
		if req, ok := decode[cri.CreateContainerRequest](request); ok {
			t, config := podOf(req.GetSandboxConfig()), req.GetConfig()
			t.SandboxID = safetext.Name(req.GetPodSandboxId())
			t.Container, t.Attempt = safetext.Name(config.GetMetadata().GetName()), config.GetMetadata().GetAttempt()
			_, t.HasPreStop = config.GetAnnotations()[preStopAnnotation]
			return t
		}
	case step.StopContainer:
		if req, ok := decode[cri.StopContainerRequest](request); ok {
			t := r.owners.container(req.GetContainerId())
			t.Granted = seconds(req.GetTimeout())
			return t
		}
	case step.ExecSync:
		if req, ok := decode[cri.ExecSyncRequest](request); ok {
			t := r.owners.container(req.GetContainerId())
			t.Granted, t.Executable = seconds(req.GetTimeout()), safetext.Executable(req.GetCmd())
			return t
		}
	// The requests of each of these groups have the ID as their first field, and no more of them is read.
	case step.StartContainer, step.RemoveContainer, "ContainerStatus", "ContainerStats", "UpdateContainerResources",
		"ReopenContainerLog", "CheckpointContainer", "Exec", "Attach":
		if id, ok := idOf(request); ok {
			return r.owners.container(id)
		}
	case step.StopPodSandbox, step.RemovePodSandbox, "PodSandboxStatus", "PodSandboxStats",
		"UpdatePodSandboxResources", "PortForward":
		if id, ok := idOf(request); ok {
			return r.owners.sandbox(id)
		}
	}
	return nil
}

// readReply completes end, and makes its error text fit for the feed. Polled lists are never decoded.
func (r *Relay) readReply(call step.Call, request, reply *message, answered bool, end *step.End) {
	text := end.Error
	end.Error = ""
	defer func() { _ = recover() }()
	if end.Outcome == step.Cut {
		end.Error = text // crilens wrote it
	} else if text != "" {
		end.Class = step.ClassOf(text)
		end.Error = redactError(call.Method, request, text)
	}
	if !answered || call.Target == nil {
		return
	}
	switch {
	case call.Method == step.RunPodSandbox || call.Method == step.CreateContainer:
		// Both replies have the new ID as their first field.
		if id, ok := idOf(reply); ok {
			end.Made = safetext.Name(id)
			r.owners.add(end.Made, call.Target)
		}
	case call.Method == step.RemoveContainer:
		r.owners.Remove(call.Target.ContainerID)
	case call.Method == step.RemovePodSandbox:
		r.owners.Remove(call.Target.SandboxID)
	case call.Hook():
		end.ExitCode = exitCode(reply)
	}
}

// exitCode reads an ExecSyncResponse without copying the output in it, which can be of any size.
func exitCode(reply *message) (code int32) {
	const exitCodeField = 3
	fields := reply.Reader()
	defer fields.Close()
	for {
		tag, _ := binary.ReadUvarint(fields)
		value, err := binary.ReadUvarint(fields)
		switch number, kind := protowire.DecodeTag(tag); {
		case err != nil:
			return code
		case kind == protowire.BytesType && value <= uint64(fields.Remaining()):
			_, _ = fields.Discard(int(value))
		case kind != protowire.VarintType:
			return code
		case number == exitCodeField:
			code = int32(value)
		}
	}
}

func podOf(config *cri.PodSandboxConfig) *step.Target {
	m := config.GetMetadata()
	return &step.Target{
		Namespace: safetext.Name(m.GetNamespace()), Pod: safetext.Name(m.GetName()), UID: safetext.Name(m.GetUid()),
	}
}

// labelsOf returns nothing for a pod with too many labels to carry; the observer then has them from elsewhere.
func labelsOf(config *cri.PodSandboxConfig) map[string]string {
	if len(config.GetLabels()) > maxLabels {
		return nil
	}
	labels := make(map[string]string, len(config.GetLabels()))
	for key, value := range config.GetLabels() {
		labels[safetext.Line(key, 2*safetext.MaxName)] = safetext.Name(value)
	}
	return labels
}

// seconds keeps an absurd timeout from overflowing, here and in the sums that are made with it.
func seconds(n int64) time.Duration {
	return time.Duration(min(max(n, 0), math.MaxInt32)) * time.Second
}

// setTraceparent makes the call's span the parent of the runtime's own, unless the caller is tracing the call itself.
func (r *Relay) setTraceparent(call step.Call, md metadata.MD) {
	t := call.Target
	if !r.trace.Load() || t == nil {
		return
	}
	if given := md["traceparent"]; len(given) > 0 {
		if caller, sampled := traceid.Sampled(given[0]); sampled {
			t.Caller = caller
			return
		}
	}
	if t.UID == "" {
		return
	}
	// The relay cannot tell why a container is stopped or an image pulled. Where it picks the wrong trace, the observer
	// puts the step in the right one, with a link to this.
	trace := traceid.Start(t.UID)
	switch {
	case call.Method == step.StopContainer, call.Method == step.RemoveContainer,
		call.Method == step.StopPodSandbox, call.Method == step.RemovePodSandbox,
		call.Hook() && t.HasPreStop && !r.owners.justCreated(t.ContainerID):
		trace = traceid.Termination(t.UID)
	case t.Attempt > 0:
		trace = traceid.Restart(t.UID, t.Container, t.Attempt)
	}
	t.Span = traceid.Context{Trace: trace, Span: traceid.NewSpan()}
	md["traceparent"] = []string{t.Span.Traceparent()}
}

const (
	// maxOwners is how many IDs are kept. The one that has gone unused for longest is dropped first. The observer asks the
	// runtime about an ID that the relay does not know.
	maxOwners = 8192
	// hookWindow is how soon after a container's creation a hook is more likely its postStart than its preStop.
	hookWindow = 3 * time.Second
)

// owners remembers the pod of each sandbox and container ID, since most calls carry nothing else.
type owners struct{ *lru.Cache }

type owner struct {
	namespace, pod, uid  string
	sandboxID, container string
	attempt              uint32
	hasPreStop           bool
	created              time.Time
}

func (o owners) add(id string, t *step.Target) {
	o.Add(id, owner{
		namespace: t.Namespace, pod: t.Pod, uid: t.UID, sandboxID: t.SandboxID, container: t.Container,
		attempt: t.Attempt, hasPreStop: t.HasPreStop, created: time.Now(),
	})
}

// get returns the zero owner for an unknown ID.
func (o owners) get(id string) owner {
	cached, _ := o.Get(id)
	w, _ := cached.(owner)
	return w
}

func (o owners) container(id string) *step.Target {
	id = safetext.Name(id)
	w := o.get(id)
	return &step.Target{
		Namespace: w.namespace, Pod: w.pod, UID: w.uid, SandboxID: w.sandboxID,
		ContainerID: id, Container: w.container, Attempt: w.attempt, HasPreStop: w.hasPreStop,
	}
}

func (o owners) sandbox(id string) *step.Target {
	id = safetext.Name(id)
	w := o.get(id)
	return &step.Target{Namespace: w.namespace, Pod: w.pod, UID: w.uid, SandboxID: id, Attempt: w.attempt}
}

func (o owners) justCreated(id string) bool { return time.Since(o.get(id).created) < hookWindow }

// redactError returns a runtime's error text, bounded, and without the secrets that runtimes repeat in their errors.
// The caller of the call gets the original.
func redactError(name step.Name, request *message, text string) string {
	secrets, known := secretsOf(name, request)
	// The OCI runtime repeats commands and variables that came in an earlier call, or from the image.
	switch {
	case !known, name == step.StartContainer, name == step.ExecSync, name == "Exec":
		return redact.Outline(text, secrets...)
	case name == step.CreateContainer: // CRI-O runs the OCI runtime here
		return redact.Reported(text, secrets...)
	}
	return redact.Error(text, secrets...)
}

// secretsOf lists the values in a request that no output may show. known is false if it cannot tell them all.
func secretsOf(name step.Name, request *message) (secrets []string, known bool) {
	switch name {
	case step.CreateContainer:
		req, ok := decode[cri.CreateContainerRequest](request)
		config := req.GetConfig()
		secrets = slices.Concat(config.GetCommand(), config.GetArgs())
		for _, env := range config.GetEnvs() {
			secrets = append(secrets, string(env.GetValue()))
		}
		return secrets, ok && validImage(config.GetImage())
	case step.PullImage:
		req, ok := decode[cri.PullImageRequest](request)
		a := req.GetAuth()
		secrets = []string{a.GetUsername(), a.GetPassword(), a.GetAuth(), a.GetIdentityToken(), a.GetRegistryToken()}
		return secrets, ok && validImage(req.GetImage())
	case "ImageStatus", "RemoveImage": // both have the image as their first field
		req, ok := decode[cri.RemoveImageRequest](request)
		return nil, ok && validImage(req.GetImage())
	case step.ExecSync, "Exec": // both have the command as their second field
		req, ok := decode[cri.ExecSyncRequest](request)
		return req.GetCmd(), ok
	}
	return nil, true
}

// validImage is false for a name that may hold credentials, of which a parser's error repeats any part.
func validImage(spec *cri.ImageSpec) bool { return redact.Image(spec.GetImage()) == spec.GetImage() }

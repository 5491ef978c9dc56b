package proxy

import (
	"bytes"
	"encoding/binary"
	"math"
	"time"

	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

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

package proxy

import (
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

// errDraining ends an event stream. Its caller opens a new one, which reaches the next relay.
var errDraining = status.Error(codes.Unavailable, "crilens is handing over; open the stream again")

// errClosed ends the calls that are in flight when the relay is closed.
var errClosed = status.Error(codes.Unavailable, "crilens has stopped")

// cutError is the cause with which a cut cancels the call to the runtime.
type cutError string

func (e cutError) Error() string { return string(e) }

// forward handles every call.
func (r *Relay) forward(_ any, caller grpc.ServerStream) error {
	fullMethod, _ := grpc.MethodFromServerStream(caller)
	if fullMethod == pingMethod {
		return answerPing(caller)
	}
	m, to := methodOf(fullMethod), r.runtime
	if m.image {
		to = r.image
	}
	if m.unary {
		return r.forwardUnary(caller, to, fullMethod, m)
	}
	return r.forwardStream(caller, to, fullMethod, m)
}

func (r *Relay) forwardUnary(caller grpc.ServerStream, to *upstream, fullMethod string, m method) error {
	var request, reply message
	if err := caller.RecvMsg(&request); err != nil {
		return err
	}
	defer request.Free()

	ctx := caller.Context()
	md, options := outgoingMetadata(ctx)
	call := step.Call{Method: m.name, Target: r.readRequest(m.name, &request)}
	var cut func(string)
	if !call.Poll() {
		r.setTraceparent(call, md)
		var cancel context.CancelCauseFunc
		ctx, cancel = context.WithCancelCause(ctx)
		defer cancel(nil)
		cut = func(message string) { cancel(cutError(safetext.Message(message))) }
	}
	flight := r.table.Begin(call, cut)

	var header, trailer metadata.MD
	options = append(options, grpc.Header(&header), grpc.Trailer(&trailer))
	err := to.ready(ctx).Invoke(metadata.NewOutgoingContext(ctx, md), fullMethod, &request, &reply, options...)
	defer reply.Free()

	// A cut counts only if it is what ended the call: an answer that has arrived wins.
	reason, wasCut := errors.AsType[cutError](context.Cause(ctx))
	if wasCut = wasCut && status.Code(err) == codes.Canceled; wasCut {
		err = status.Error(codes.DeadlineExceeded, string(reason))
	}
	err = r.errorIfClosed(err)
	if header != nil {
		_ = caller.SetHeader(ownHeadersRemoved(header)) // if the caller has left, the outcome says so
	}
	caller.SetTrailer(ownHeadersRemoved(trailer))
	answered := err == nil
	if answered {
		err = caller.SendMsg(&reply)
	}

	end := endOf(caller.Context(), err, wasCut)
	r.readReply(call, &request, &reply, answered, &end)
	r.table.Finish(flight, end)
	return err
}

func (r *Relay) forwardStream(caller grpc.ServerStream, to *upstream, fullMethod string, m method) (err error) {
	call := step.Call{Method: m.name, Endless: m.endless}
	if m.name == step.Other {
		call.FullMethod = safetext.Name(fullMethod)
	}
	flight := r.table.Begin(call, nil)
	defer func() {
		end := endOf(caller.Context(), err, false)
		if end.Error != "" {
			end.Class, end.Error = step.Unclassified, redact.Error(end.Error)
		}
		if m.name == step.Other && err != nil {
			end.Error = codes.Code(end.Code).String() // there is no telling what an unknown method's error repeats
		}
		r.table.Finish(flight, end)
	}()

	ctx, cancel := context.WithCancelCause(caller.Context())
	defer cancel(nil)
	if m.endless {
		// Once GOAWAY is out, so that the caller does not open its next stream here again.
		defer context.AfterFunc(r.serving, func() {
			time.AfterFunc(2*handshakeTime, func() { cancel(errDraining) })
		})()
	}
	md, options := outgoingMetadata(ctx)
	both := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
	runtime, err := to.ready(ctx).NewStream(metadata.NewOutgoingContext(ctx, md), both, fullMethod, options...)
	if err == nil {
		// This ends with the handler, whose return fails the caller's RecvMsg.
		go copyRequests(caller, runtime, cancel)
		err = copyReplies(runtime, caller)
	}
	if cause := context.Cause(ctx); status.Code(err) == codes.Canceled && cause != nil {
		return cause
	}
	return r.errorIfClosed(err)
}

// errorIfClosed replaces the Canceled that gRPC gives to the calls of a connection that is closed. The kubelet would
// think that it had cancelled the call itself.
func (r *Relay) errorIfClosed(err error) error {
	if status.Code(err) == codes.Canceled && r.open.Err() != nil {
		return errClosed
	}
	return err
}

func copyRequests(caller grpc.ServerStream, runtime grpc.ClientStream, fail context.CancelCauseFunc) {
	for {
		var m message
		if err := caller.RecvMsg(&m); errors.Is(err, io.EOF) {
			_ = runtime.CloseSend() // it never fails
			return
		} else if err != nil {
			fail(err)
			return
		}
		err := runtime.SendMsg(&m)
		m.Free()
		if err != nil {
			return // copyReplies gets the status
		}
	}
}

func copyReplies(runtime grpc.ClientStream, caller grpc.ServerStream) error {
	// There is no header when the runtime answers with a status alone, and RecvMsg reports any error.
	if header, _ := runtime.Header(); header != nil {
		if err := caller.SendHeader(ownHeadersRemoved(header)); err != nil {
			return err
		}
	}
	for {
		var m message
		if err := runtime.RecvMsg(&m); err != nil {
			caller.SetTrailer(ownHeadersRemoved(runtime.Trailer()))
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
		err := caller.SendMsg(&m)
		m.Free()
		if err != nil {
			return err
		}
	}
}

// outgoingMetadata returns a copy of the caller's metadata, and options for the parts of it that gRPC writes by itself.
func outgoingMetadata(ctx context.Context) (metadata.MD, []grpc.CallOption) {
	md, _ := metadata.FromIncomingContext(ctx)
	options := make([]grpc.CallOption, 0, 2)
	if v := md[":authority"]; len(v) == 1 && v[0] != authority {
		options = append(options, grpc.CallAuthority(v[0]))
	}
	if v := md["content-type"]; len(v) == 1 {
		if subtype, ok := strings.CutPrefix(v[0], "application/grpc+"); ok {
			options = append(options, grpc.CallContentSubtype(subtype))
		}
	}
	return ownHeadersRemoved(md), options
}

// ownHeadersRemoved drops the headers that gRPC writes anew on each connection.
func ownHeadersRemoved(md metadata.MD) metadata.MD {
	delete(md, ":authority")
	delete(md, "content-type")
	delete(md, "user-agent")
	delete(md, "grpc-accept-encoding")
	return md
}

// deadlineSkew is how much sooner than the relay a caller may see its own deadline pass, and cancel.
const deadlineSkew = 50 * time.Millisecond

// endOf says how a call ended for its caller. A caller that has gone got no reply, whatever the runtime said.
func endOf(caller context.Context, err error, wasCut bool) step.End {
	if left := caller.Err(); left != nil {
		if deadline, ok := caller.Deadline(); ok && time.Until(deadline) < deadlineSkew {
			left = context.DeadlineExceeded
		}
		err, wasCut = status.FromContextError(left).Err(), false
	}
	if err == nil {
		return step.End{Outcome: step.OK}
	}
	s := status.Convert(err)
	end := step.End{Outcome: step.Error, Code: uint32(s.Code()), Error: s.Message()}
	switch {
	case wasCut:
		end.Outcome = step.Cut
	case s.Code() == codes.Canceled:
		end.Outcome = step.Canceled
	case s.Code() == codes.DeadlineExceeded:
		end.Outcome = step.Timeout
	}
	return end
}

// method is what the relay knows of a gRPC method.
type method struct {
	name    step.Name
	unary   bool
	image   bool // it belongs to the image service
	endless bool // it streams events until its caller leaves
}

var knownMethods = func() map[string]method {
	methods := map[string]method{}
	for _, service := range []*grpc.ServiceDesc{&cri.RuntimeService_ServiceDesc, &cri.ImageService_ServiceDesc} {
		prefix, image := "/"+service.ServiceName+"/", service == &cri.ImageService_ServiceDesc
		for _, m := range service.Methods {
			methods[prefix+m.MethodName] = method{name: step.Name(m.MethodName), unary: true, image: image}
		}
		for _, s := range service.Streams {
			name := step.Name(s.StreamName)
			methods[prefix+s.StreamName] = method{name: name, image: image, endless: name.Is(step.Endless)}
		}
	}
	return methods
}()

// methodOf treats an unknown method as a two-way stream, which on the wire covers every kind of call. Only its name
// can tell whether it is meant to end.
func methodOf(fullMethod string) method {
	if m, ok := knownMethods[fullMethod]; ok {
		return m
	}
	return method{
		name:  step.Other,
		image: strings.Contains(fullMethod, ".ImageService/"),
		endless: strings.Contains(fullMethod, "Event") || strings.Contains(fullMethod, "Watch") ||
			strings.Contains(fullMethod, "Subscribe"),
	}
}

// message is a gRPC message in the buffers that it arrived in. Whoever receives one frees it.
type message struct{ mem.BufferSlice }

// rawCodec moves messages without copying or decoding them. The relay sends and receives nothing but a *message.
type rawCodec struct{}

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	m := v.(*message)
	m.Ref() // gRPC frees what it is given
	return m.BufferSlice, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref() // gRPC frees data on return
	v.(*message).BufferSlice = data
	return nil
}

// Name is empty so that the content type stays application/grpc.
func (rawCodec) Name() string { return "" }

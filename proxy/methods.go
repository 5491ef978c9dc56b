package proxy

import (
	"strings"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/step"
)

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

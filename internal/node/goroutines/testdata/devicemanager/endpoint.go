// Package devicemanager has the kubelet's client of a device plugin, with the name that the collector goes by.
package devicemanager

import "github.com/crilens/crilens/internal/node/goroutines/testdata/kubelet"

type endpointImpl struct{}

// Allocate waits as for a plugin that does not answer.
func Allocate(p *kubelet.Pod) { new(endpointImpl).allocate(p) }

//go:noinline
func (*endpointImpl) allocate(p *kubelet.Pod) { <-p.Done }

package proxy

import (
	"google.golang.org/grpc/mem"
)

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

// Package traceid derives the IDs of a pod's traces, so that relays and observers agree on them without talking.
package traceid

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"strings"
)

// Trace is a W3C trace ID.
type Trace [16]byte

// Span is a W3C span ID.
type Span [8]byte

// Start is the trace of a pod's start: its UID without dashes, or a hash of a UID of another shape.
func Start(uid string) Trace {
	var t Trace
	if t.UnmarshalText([]byte(strings.ReplaceAll(uid, "-", ""))) != nil || t == (Trace{}) {
		return derive(uid, "start")
	}
	return t
}

// Restart is the trace in which a container, or with no container the sandbox, gets the given attempt.
func Restart(uid, container string, attempt uint32) Trace {
	return derive(uid, fmt.Sprintf("restart/%s/%d", container, attempt))
}

// Termination is the trace in which a pod is stopped.
func Termination(uid string) Trace { return derive(uid, "termination") }

// Removal is the trace of the deletion of a pod that had already finished.
func Removal(uid string) Trace { return derive(uid, "removal") }

func derive(uid, purpose string) Trace {
	sum := sha256.Sum256([]byte(uid + "/" + purpose))
	return Trace(sum[:16])
}

// Root is the ID of the trace's root span.
func (t Trace) Root() Span {
	sum := sha256.Sum256(t[:])
	return Span(sum[:8])
}

// NewSpan returns a random ID.
func NewSpan() Span {
	var s Span
	binary.BigEndian.PutUint64(s[:], rand.Uint64()|1)
	return s
}

// NewTrace returns a random ID, for a call that belongs to no pod.
func NewTrace() Trace {
	span := NewSpan()
	return derive(string(span[:]), "node")
}

func (t Trace) String() string { return hex.EncodeToString(t[:]) }

// MarshalText writes the ID in hexadecimal.
func (t Trace) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, t[:]), nil }

// UnmarshalText reads the ID in hexadecimal.
func (t *Trace) UnmarshalText(text []byte) error { return unhex(t[:], text) }

// MarshalText writes the ID in hexadecimal.
func (s Span) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, s[:]), nil }

// UnmarshalText reads the ID in hexadecimal.
func (s *Span) UnmarshalText(text []byte) error { return unhex(s[:], text) }

func unhex(id, text []byte) error {
	if len(text) != 2*len(id) {
		return fmt.Errorf("ID has %d digits, not %d", len(text), 2*len(id))
	}
	_, err := hex.Decode(id, text)
	return err
}

// Context is a span within its trace.
type Context struct {
	Trace Trace `json:"trace"`
	Span  Span  `json:"span"`
}

// Traceparent is the header value that makes the span a sampled parent.
func (c Context) Traceparent() string { return fmt.Sprintf("00-%x-%x-01", c.Trace[:], c.Span[:]) }

// Sampled reads a traceparent header, and reports whether it is valid and sampled.
func Sampled(traceparent string) (c Context, ok bool) {
	parts := strings.SplitN(traceparent, "-", 5)
	var flags [1]byte
	if len(parts) < 4 || c.Trace.UnmarshalText([]byte(parts[1])) != nil ||
		c.Span.UnmarshalText([]byte(parts[2])) != nil || unhex(flags[:], []byte(parts[3])) != nil {
		return Context{}, false
	}
	return c, flags[0]&1 == 1 && c.Trace != Trace{} && c.Span != Span{}
}

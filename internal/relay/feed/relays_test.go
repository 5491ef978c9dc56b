package feed

import "testing"

func TestEndOfARestHasTheRelaysReadAtOnce(t *testing.T) {
	r, reader := NewRelays(), &cuts{wake: make(chan struct{}, 1)}
	r.followed[1] = reader
	if r.Rest(true); len(reader.wake) != 0 {
		t.Error("a rest begins with a read")
	}
	if r.Rest(false); len(reader.wake) == 0 {
		t.Error("a question would wait for the next read")
	}
}

package traceid

import "testing"

// FuzzTraceparent checks that a header is taken only with usable IDs, and that any UID makes one that is.
func FuzzTraceparent(f *testing.F) {
	f.Add("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01")
	f.Add("00-00000000000000000000000000000000-0000000000000000-01-more")
	f.Add("00000000-0000-0000-0000-000000000000")
	f.Add("---")
	f.Fuzz(func(t *testing.T, text string) {
		if c, ok := Sampled(text); ok && (c.Trace == Trace{} || c.Span == Span{}) {
			t.Errorf("took %+v", c)
		}
		own := Context{Start(text), Start(text).Root()}
		if got, ok := Sampled(own.Traceparent()); !ok || got != own {
			t.Errorf("%s was read as %+v, %t", own.Traceparent(), got, ok)
		}
	})
}

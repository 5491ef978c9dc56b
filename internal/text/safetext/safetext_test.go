package safetext

import (
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"
)

func TestLine(t *testing.T) {
	for _, c := range []struct {
		name, text string
		limit      int
		want       string
	}{
		{"plain", "nœud 節点", 20, "nœud 節点"},
		{"at the limit", "12345678", 8, "12345678"},
		{"past the limit", "123456789", 8, "12345…"},
		{"cut between characters", "節点節点", 10, "節点…"},
		{"no room for the ellipsis", "1234", 2, ""},
		{"line ends", "a\r\nb\tc\u2028d\u0085e", 20, "a  b c d e"},
		{"escape sequences", "\x1b[2J\x1b]0;x\a\u009b1m\x00\x7f", 20, "?[2J?]0;x??1m??"},
		{"reversed and hidden text", "a\u202eb\u200bc\U000e0041", 20, "a?b?c?"},
		{"invalid UTF-8", "a\xff\xc3", 20, "a??"},
		{"shorter once harmless", "\u202e\u202e", 2, "??"},
	} {
		if got := Line(c.text, c.limit); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestExecutableLeavesOutArguments(t *testing.T) {
	for want, commands := range map[string][][]string{
		"sh": {{"/bin/sh", "-c", "secret"}, {"/bin/sh -c secret"}, {"sh\t/secret"}, {"sh\nsecret"}},
		"":   {nil, {""}, {"TOKEN=secret run"}, {"TOKEN=a/secret"}, {" secret"}, {"run;secret"}, {`run"secret"`}, {"run\x00secret"}, {"https://me:secret@host"}},
	} {
		for _, command := range commands {
			if got := Executable(command); got != want {
				t.Errorf("%q: got %q, want %q", command, got, want)
			}
		}
	}
}

func TestDuration(t *testing.T) {
	for d, want := range map[time.Duration]string{
		0: "0s", 400400 * time.Microsecond: "400ms", 1290 * time.Millisecond: "1.2s", 41900 * time.Millisecond: "41s",
		2 * time.Minute: "2m", 200 * time.Second: "3m20s", time.Hour + 59*time.Second: "1h", 65 * time.Minute: "1h5m",
	} {
		if got := Duration(d); got != want {
			t.Errorf("%s: got %q, want %q", d, got, want)
		}
	}
}

// FuzzLine checks that any text comes out bounded and printable, and is then left alone.
func FuzzLine(f *testing.F) {
	f.Add("\x1b[2J\u202e\xff節点", uint16(9))
	f.Add(strings.Repeat("é", 600), uint16(MaxMessage))
	f.Add("x", uint16(0))
	f.Fuzz(func(t *testing.T, text string, limit uint16) {
		got := Line(text, int(limit))
		if len(got) > int(limit) || !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Fatalf("got %q", got)
		}
		if again := Line(got, int(limit)); again != got {
			t.Fatalf("%q became %q", got, again)
		}
	})
}

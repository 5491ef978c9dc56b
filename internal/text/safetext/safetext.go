// Package safetext turns text from pods and runtimes into bounded text that does nothing in a terminal, log or label.
package safetext

import (
	"fmt"
	"path"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/crilens/crilens/internal/text/lazy"
)

// Limits in bytes. Kubernetes allows no longer name, and no longer event message.
const (
	MaxName    = 253
	MaxMessage = 1024
)

const ellipsis = "…"

// Line returns s as one line of valid, printable UTF-8 of at most limit bytes. Its cost depends on limit, not on s.
func Line(s string, limit int) string {
	if len(s) <= limit && !strings.ContainsFunc(s, unsafe) {
		return s
	}
	var b strings.Builder
	for _, r := range s {
		switch {
		case unicode.IsSpace(r):
			r = ' '
		case unsafe(r):
			r = '?'
		}
		b.WriteRune(r)
		if b.Len() > limit {
			return shorten(b.String(), limit)
		}
	}
	return b.String()
}

// Name is Line for the name of a pod, container, process or the like.
func Name(s string) string { return Line(s, MaxName) }

// Message is Line for an error text or a sentence.
func Message(s string) string { return Line(s, MaxMessage) }

// Abridge leaves out the middle of an error that is too long for a message, between words: the reason comes last.
func Abridge(s string) string {
	const head, tail = MaxMessage / 4, MaxMessage * 2 / 3
	if len(s) <= MaxMessage {
		return s
	}
	_, end, _ := strings.Cut(s[len(s)-tail:], " ")
	return s[:strings.LastIndexByte(s[:head], ' ')+1] + ellipsis + " " + end
}

var plainPath = lazy.Regexp(`^[\pL\pN_./+[-]+$`)

// Executable names the program of a command. People do put a whole command line, or VAR=value, in its first word,
// so it names nothing that does not look like a path.
func Executable(command []string) string {
	if len(command) == 0 {
		return ""
	}
	word, _, _ := strings.Cut(Message(command[0]), " ")
	if !plainPath().MatchString(word) {
		return ""
	}
	return Line(path.Base(word), 64)
}

// unsafe also covers the format characters that reverse or hide text.
func unsafe(r rune) bool { return r == utf8.RuneError || !unicode.IsPrint(r) }

func shorten(s string, limit int) string {
	end := limit - len(ellipsis)
	if end < 0 {
		return ""
	}
	for !utf8.RuneStart(s[end]) {
		end--
	}
	return s[:end] + ellipsis
}

// Duration writes d as people do: 400ms, 41s, 2m, 3m20s, 1h5m.
func Duration(d time.Duration) string {
	switch {
	case d < time.Second:
		d = d.Round(time.Millisecond)
	case d < 10*time.Second:
		d = d.Truncate(100 * time.Millisecond)
	case d < time.Hour:
		d = d.Truncate(time.Second)
	default:
		d = d.Truncate(time.Minute)
	}
	s := d.String()
	if strings.HasSuffix(s, "m0s") {
		s = strings.TrimSuffix(s, "0s")
	}
	if strings.HasSuffix(s, "h0m") {
		s = strings.TrimSuffix(s, "0m")
	}
	return s
}

// Bytes writes a size with about three digits.
func Bytes(n int64) string {
	size, units := float64(n), []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for size >= 1024 && len(units) > 1 {
		size, units = size/1024, units[1:]
	}
	if n < 1024 || size >= 100 {
		return fmt.Sprintf("%.0f %s", size, units[0])
	}
	return fmt.Sprintf("%.1f %s", size, units[0])
}

// Some lists the first few names, and says how many more there are.
func Some(names []string, few int) string {
	if len(names) > few {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:few], ", "), len(names)-few)
	}
	return strings.Join(names, ", ")
}

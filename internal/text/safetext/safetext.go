// Package safetext turns text from pods and runtimes into bounded text that does nothing in a terminal, log or label.
package safetext

import (
	"path"
	"regexp"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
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

var plainPath = regexp.MustCompile(`^[\pL\pN_./+[-]+$`)

// Executable names the program of a command. People do put a whole command line, or VAR=value, in its first word,
// so it names nothing that does not look like a path.
func Executable(command []string) string {
	if len(command) == 0 {
		return ""
	}
	word, _, _ := strings.Cut(Message(command[0]), " ")
	if !plainPath.MatchString(word) {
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

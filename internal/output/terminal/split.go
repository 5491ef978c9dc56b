package terminal

import (
	"strings"

	"github.com/crilens/crilens/internal/text/lazy"
)

// glue stands for a space at which a line must not be broken. No harmless text has it.
const glue = "\x00"

var (
	// command is one that a note or advice quotes.
	command = lazy.Regexp(`"(?:sudo )?(?:crilens|systemctl|journalctl|kubectl) [^"]*"`)
	// longID is a word that is the ID of a container or a sandbox. An ID in a path, a digest or a command stays whole.
	longID = lazy.Regexp(`^([\\"'(]*[0-9a-f]{13})[0-9a-f]{51}([\\"'),.:;]*)$`)
)

// words splits text where a line may be broken. A command is one word.
func words(text string) []string {
	all := strings.Fields(command().ReplaceAllStringFunc(text, glued))
	for i, word := range all {
		all[i] = strings.ReplaceAll(shortID(word), glue, " ")
	}
	return all
}

func glued(text string) string { return strings.ReplaceAll(text, " ", glue) }

// pasteable reports whether a word is a path, a digest or a command, which is of use only in one piece.
func pasteable(word string) bool {
	return strings.ContainsAny(word, "/ ") || strings.Contains(word, "sha256:")
}

// shortID shortens an ID as crictl does, and returns any other word as it is.
func shortID(word string) string { return longID().ReplaceAllString(word, "$1$2") }

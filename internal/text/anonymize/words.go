package anonymize

import (
	_ "embed" // for the vocabulary
	"slices"
	"strings"
	"sync"

	"github.com/crilens/crilens/internal/text/redact"
)

// wordList has the words of crilens's own sentences and commands, and of a node's standard paths, as far as
// redact.Common lacks them. A word that is missing here is replaced if a pod has it as its name, which hides too much
// and never too little.
//
//go:embed words.txt
var wordList string

var vocabulary = sync.OnceValue(func() []string { return strings.Fields(wordList) })

// ordinary reports whether text, in lower case, occurs in reports without being a name.
func ordinary(text string) bool {
	return len(text) == 1 || strings.Trim(text, "0123456789") == "" || redact.Common(text) || slices.Contains(vocabulary(), text)
}

var lower = redact.Lower

func alphanumeric(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
}

// beginsWord also accepts the place after an escape, such as %2F in a URL or \n in a quoted error.
func beginsWord(text string, at int) bool {
	return at == 0 || !alphanumeric(text[at-1]) || at >= 2 && text[at-2] == '\\' || at >= 3 && text[at-3] == '%'
}

func endsWord(text string, at int) bool { return at == len(text) || !alphanumeric(text[at]) }

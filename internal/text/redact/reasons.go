package redact

import (
	"cmp"
	_ "embed" // for the list of reasons
	"slices"
	"strings"
)

// reasonList has the phrases that say why a call failed. They survive redaction, so that advice can depend on them.
//
//go:embed reasons.txt
var reasonList string

var reasons = slices.DeleteFunc(strings.Split(strings.ReplaceAll(reasonList, "\r", ""), "\n"), func(line string) bool { return line == "" || line[0] == '#' })

type foundReason struct {
	phrase   string
	from, to int
}

// findReasons returns the reasons in text, whatever their case, in order and without overlaps.
func findReasons(text string) []foundReason {
	lower := Lower(text)
	var all []foundReason
	for _, phrase := range reasons {
		wanted := Lower(phrase)
		for from := 0; ; from += len(wanted) {
			i := strings.Index(lower[from:], wanted)
			if i < 0 {
				break
			}
			from += i
			all = append(all, foundReason{phrase, from, from + len(wanted)})
		}
	}
	slices.SortFunc(all, func(a, b foundReason) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(b.to, a.to)) })
	end := 0
	return slices.DeleteFunc(all, func(r foundReason) bool {
		overlaps := r.from < end
		end = max(end, r.to)
		return overlaps
	})
}

// Reasons returns the last few reasons in text. The innermost error comes last, after whatever is quoted.
func Reasons(text string) []string {
	const few = 2
	found := findReasons(text)
	var phrases []string
	for _, r := range found[max(0, len(found)-few):] {
		phrases = append(phrases, r.phrase)
	}
	return phrases
}

package step

import "github.com/crilens/crilens/internal/text/lazy"

// ErrorClass is what crilens makes of a runtime's error. The relay decides it on the original text, as redaction may
// change the words.
type ErrorClass string

// The classes.
const (
	// NameReserved is the refusal of a retry while the runtime is still at work on an earlier attempt.
	NameReserved ErrorClass = "name-reserved"
	// Unclassified is any other error.
	Unclassified ErrorClass = "other"
)

// nameReserved is anchored, as the rest of an error may quote the pod's spec.
var nameReserved = lazy.Regexp(
	`^failed to reserve (sandbox|container) name |^([Kk]ubelet may be retrying .{0,300})?error reserving (pod|ctr) name `)

// ClassOf classifies the text of a runtime's error.
func ClassOf(text string) ErrorClass {
	if nameReserved().MatchString(text) {
		return NameReserved
	}
	return Unclassified
}

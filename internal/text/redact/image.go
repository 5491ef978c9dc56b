package redact

import (
	_ "crypto/sha256" // a digest is valid only if its hash is linked in
	_ "crypto/sha512"
	"strings"

	"github.com/distribution/reference"

	"github.com/crilens/crilens/internal/text/safetext"
)

// Image returns a valid image name unchanged, and one whose only fault is a capital letter. Any other may hold a login,
// and there is no telling where, so nothing of it is kept.
func Image(name string) string {
	if name == "" {
		return ""
	}
	if safetext.Message(name) == name {
		if _, err := reference.ParseAnyReference(strings.ToLower(name)); err == nil {
			return name
		}
	}
	return "<invalid name>"
}

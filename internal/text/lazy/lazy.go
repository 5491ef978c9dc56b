// Package lazy puts off work that a package would do at its start. The relay links all of the observer's packages, and
// would pay for them in memory.
package lazy

import (
	"regexp"
	"sync"
)

// Regexp compiles the pattern when it is first used.
func Regexp(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

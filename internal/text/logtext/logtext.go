// Package logtext picks the line that says most from the end of a program's log.
package logtext

import (
	"strings"

	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/redact"
)

// MaxLines is how many of a log's last lines are looked at.
const MaxLines = 50

var (
	numbered = lazy.Regexp(`\w*\d\w*`)
	trouble  = lazy.Regexp(`(?i)error|fatal|panic|fail|exception|denied|refused|cannot|can't|unable|not found|invalid|missing|timed? ?out`)
)

// Shape is the same for lines that differ only in times, counts and IDs.
func Shape(line string) string { return numbered().ReplaceAllString(line, "") }

// Telling returns the line that says most, and how many like it there are; zero if all are blank. A known error comes
// before any other word of trouble, that before a line that only repeats, and a later line before an earlier.
func Telling(lines []string) (telling string, count int) {
	lines = lines[max(0, len(lines)-MaxLines):]
	counts := map[string]int{}
	for _, line := range lines {
		counts[Shape(line)]++
	}
	best := 0
	for _, line := range lines {
		n := counts[Shape(line)]
		score := min(n, 2)
		if len(redact.Reasons(line)) > 0 {
			score += 4
		} else if trouble().MatchString(line) {
			score += 2
		}
		if score >= best && strings.TrimSpace(line) != "" {
			telling, count, best = strings.TrimSpace(line), n, score
		}
	}
	return telling, count
}

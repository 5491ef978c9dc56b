// Package history keeps the steps that passed their budgets on disk, so that they can be explained later.
//
// The history is a directory of files with one JSON record to a line. A step gets a record when it passes its budget, more
// while it lasts, and one when it ends. Each record is complete, so losing one costs no other. Readers take no lock and
// need no running crilens.
package history

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
)

// Dir returns the directory in which the node keeps its history.
func Dir() string { return cmp.Or(os.Getenv("CRILENS_HISTORY_DIR"), "/var/lib/crilens") }

// version changes when a field changes its meaning. Every format, also a later one, must begin each line with
// versionPrefix and its number, and must not add to a file of another format.
const (
	version       = 1
	versionPrefix = `{"version":`
)

// maxRecord bounds a line, in bytes.
const maxRecord = 64 << 10

// ErrNewerFormat means that a later release has written to the history.
var ErrNewerFormat = errors.New("it is in the format of a newer crilens, and is left alone")

// Record is what was known of one slow step at one moment.
type Record struct {
	view.SlowStep
	Node  string            `json:"node"`
	State evidence.PodState `json:"state,omitempty"`
	// Timeline has the steps of the start, restart or termination that the step was part of.
	Timeline []view.Step `json:"timeline,omitempty"`
	TraceID  string      `json:"traceID,omitempty"`
}

// encode returns the record's line. To stay within limit bytes, it leaves out steps from the middle of the timeline,
// and then the last of the evidence.
func (r Record) encode(limit int) ([]byte, error) {
	for {
		line, err := json.Marshal(struct {
			Version int `json:"version"`
			Record
		}{version, r})
		switch steps, facts := len(r.Timeline), len(r.Cause.Evidence); {
		case err != nil:
			return nil, err
		case len(line) < limit:
			return append(line, '\n'), nil
		case steps > 0:
			r.Timeline = slices.Concat(r.Timeline[:steps/4], r.Timeline[steps-steps/4:])
		case facts > 0:
			r.Cause.Evidence = r.Cause.Evidence[:facts/2]
		default:
			return nil, fmt.Errorf("a record of %d bytes is too large for history.maxSize", len(line))
		}
	}
}

// cutTimeline ends a record's line, in place, before its timeline. That is most of its bytes, and a list needs none of
// them. No text in a record can imitate the key, as its quotes would be escaped.
func cutTimeline(line []byte) []byte {
	if before, _, ok := bytes.Cut(line, []byte(`,"timeline":[`)); ok {
		return append(before, '}')
	}
	return line
}

// versionOf returns the format of the line that begins with start; zero if it is no record.
func versionOf(start []byte) int {
	rest, ok := bytes.CutPrefix(start, []byte(versionPrefix))
	if end := bytes.IndexAny(rest, ",}"); ok && end > 0 {
		n, _ := strconv.Atoi(string(rest[:end]))
		return n
	}
	return 0
}

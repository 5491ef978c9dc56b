package history

import (
	"context"
	"encoding/json"
	"path/filepath"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/view"
)

// StartsDir has a line for every start, in files like those of the slow steps. It has a bound of its own, so that starts
// never push those out.
func StartsDir(dir string) string { return filepath.Join(dir, "starts") }

// AddStart queues a start. It never waits for the disk.
func (w *Writer) AddStart(s view.Start) {
	line, err := json.Marshal(struct {
		Version int `json:"version"`
		view.Start
	}{version, s})
	w.add(append(line, '\n'), err)
}

// ReadStarts lists the starts that the query selects. It gives up when ctx ends, or the disk hangs.
func ReadStarts(ctx context.Context, dir string, q Query) (view.StartList, error) {
	list, seen := view.StartList{Starts: []view.Start{}}, map[string]bool{}
	notes, err := scan(ctx, StartsDir(dir), func(line []byte) bool {
		var s view.Start
		if json.Unmarshal(line, &s) != nil {
			return false
		}
		// A line comes twice if its write was tried again.
		if list.Node = s.Node; s.Ready >= q.Since.Unix() && (q.Namespace == "" || strings.HasPrefix(s.Workload, q.Namespace+"/")) && !seen[s.UID] {
			list.Starts, seen[s.UID] = append(list.Starts, s), true
		}
		return true
	})
	if err != nil {
		return view.StartList{}, err
	}
	list.SchemaVersion, list.Time, list.Notes = view.SchemaVersion, time.Now(), notes
	return list, nil
}

// Package checkpoint carries what one observer knows to the next, across a reload or a crash.
//
// Each observer keeps one file, under a name of its own, beside the sockets. That is memory on a node as it is installed, so
// a reboot leaves nothing. A file that is missing, torn or of another version costs only what it held.
package checkpoint

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/alert"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/evidence"
	"github.com/crilens/crilens/internal/report/events"
	"github.com/crilens/crilens/internal/report/slowsteps"
	"github.com/crilens/crilens/internal/step"
	"github.com/crilens/crilens/internal/timeline"
)

// version changes when a field changes its meaning.
const version = 1

// State is one observer's knowledge at one moment.
type State struct {
	Version int
	At      time.Time
	// Relay is the PID of the relay that was serving.
	Relay     int
	Timeline  timeline.Saved
	Steps     []Step
	Events    []events.Delivery
	Downloads evidence.Downloads
	Slow      []slowsteps.Saved
}

// Step is what was found and said of one step.
type Step struct {
	ID        step.ID
	Cause     *diagnose.Cause
	Inspected time.Time
	Said      alert.Said
}

// Dir is the folder with the observers' files.
type Dir struct {
	path string
	// own is this observer's file. A PID would not do, as a reload in observe mode keeps the process.
	own string
}

// OfChart is the directory of the chart's observers, whose admin socket goes with its pod. The chart names it in
// CRILENS_STATE_DIR.
const OfChart = "/run/crilens.state"

// DirFor returns the folder of the observers that serve adminSocket.
func DirFor(adminSocket string) Dir {
	path := cmp.Or(os.Getenv("CRILENS_STATE_DIR"), strings.TrimSuffix(adminSocket, ".sock")+".state")
	return Dir{path, filepath.Join(path, rand.Text()+".json")}
}

// Write replaces this observer's file.
func (d Dir) Write(s State) error {
	s.Version = version
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(d.path, 0o700); err != nil {
		return err
	}
	scratch := d.own + ".new"
	if err := os.WriteFile(scratch, data, 0o600); err != nil {
		return errors.Join(err, os.Remove(scratch))
	}
	return os.Rename(scratch, d.own)
}

// Others lists the files of other observers.
func (d Dir) Others() []string {
	files, _ := filepath.Glob(filepath.Join(d.path, "*.json*")) // the pattern is valid
	return slices.DeleteFunc(files, func(file string) bool { return strings.HasPrefix(file, d.own) })
}

// Read returns the states in those of the files that can be read, oldest first.
func Read(files []string) (states []State) {
	for _, file := range files {
		var s State
		if data, err := os.ReadFile(file); err == nil && json.Unmarshal(data, &s) == nil && s.Version == version {
			states = append(states, s)
		}
	}
	slices.SortFunc(states, func(a, b State) int { return a.At.Compare(b.At) })
	return states
}

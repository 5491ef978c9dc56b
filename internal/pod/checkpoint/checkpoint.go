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
)

// version changes when a field changes its meaning.
const version = 1

// Header begins every state.
type Header struct {
	Version int
	At      time.Time
}

// HeaderAt returns the header of a state as of that time.
func HeaderAt(at time.Time) Header { return Header{version, at} }

func (h Header) header() Header { return h }

// A State is a struct that embeds Header.
type State interface{ header() Header }

// Dir is the directory with the observers' files.
type Dir struct {
	path string
	// own is this observer's file. A PID would not do, as a reload in observe mode keeps the process.
	own string
}

// OfChart is the directory of the chart's observers, whose admin socket goes with its pod. The chart names it in
// CRILENS_STATE_DIR.
const OfChart = "/run/crilens.state"

// DirFor returns the directory of the observers that serve adminSocket.
func DirFor(adminSocket string) Dir {
	path := cmp.Or(os.Getenv("CRILENS_STATE_DIR"), strings.TrimSuffix(adminSocket, ".sock")+".state")
	return Dir{path, filepath.Join(path, rand.Text()+".json")}
}

// Write replaces this observer's file.
func (d Dir) Write(s State) error {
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
func Read[S State](files []string) (states []S) {
	for _, file := range files {
		var s S
		if data, err := os.ReadFile(file); err == nil && json.Unmarshal(data, &s) == nil && s.header().Version == version {
			states = append(states, s)
		}
	}
	slices.SortFunc(states, func(a, b S) int { return a.header().At.Compare(b.header().At) })
	return states
}

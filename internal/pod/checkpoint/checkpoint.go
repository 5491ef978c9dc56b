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
)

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

// Write replaces this observer's file with the state, as JSON.
func (d Dir) Write(state any) error {
	data, err := json.Marshal(state)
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

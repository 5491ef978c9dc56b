package history

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// scan calls each with every line of this format, oldest first. The line is valid only during the call, and each
// reports whether it could be decoded. The notes say what was left out.
//
// It gives up when ctx ends, or the disk hangs. each may then still be called, so after an error the caller must leave
// alone whatever each changes.
func scan(ctx context.Context, dir string, each func(line []byte) bool) (notes []string, err error) {
	return within(ctx, dir, func(advanced func()) ([]string, error) { return scanFiles(dir, each, advanced) })
}

func scanFiles(dir string, each func(line []byte) bool, advanced func()) (notes []string, err error) {
	opened, err := openAll(dir)
	for _, f := range opened {
		defer f.Close()
	}
	if err != nil {
		return nil, err
	}
	newer, damaged := 0, 0
	in := bufio.NewReaderSize(nil, maxRecord)
	for _, f := range opened {
		in.Reset(f)
		for continued := false; ; {
			line, err := in.ReadSlice('\n')
			if errors.Is(err, io.EOF) {
				break // a last line without its end is being written, or was torn
			}
			overlong := errors.Is(err, bufio.ErrBufferFull)
			if err != nil && !overlong {
				return nil, err
			}
			advanced()
			switch v := versionOf(line); {
			case continued:
			case v > version:
				newer++
			case v != version || overlong || !each(line):
				damaged++
			}
			continued = overlong
		}
	}
	if newer > 0 {
		notes = append(notes, fmt.Sprintf("%s has records in the format of a newer crilens (%d); only that can read them.", dir, newer))
	}
	if damaged > 0 {
		notes = append(notes, fmt.Sprintf("%s has damaged records (%d), which are left out.", dir, damaged))
	}
	return notes, nil
}

// openAll opens the current file before it lists the others, so that a rotation in between hides no record.
func openAll(dir string) (opened []*os.File, err error) {
	path := filepath.Join(dir, currentFile)
	if current, err := os.Open(path); err == nil {
		opened = append(opened, current)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	all, err := files(dir)
	for _, older := range slices.Backward(all) {
		if older.path == path {
			continue
		}
		if f, err := os.Open(older.path); err == nil {
			opened = append(opened, f)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return opened, err
		}
	}
	slices.Reverse(opened)
	return opened, err
}

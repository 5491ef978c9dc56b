package volumes

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// fill makes a tree with so many entries on each level; those of the last are files.
func fill(t *testing.T, root string, fanOut ...int) {
	t.Helper()
	must(t, os.MkdirAll(root, 0o700))
	for i := range fanOut[0] {
		if path := filepath.Join(root, fmt.Sprint("entry-", i)); len(fanOut) > 1 {
			fill(t, path, fanOut[1:]...)
		} else {
			must(t, os.WriteFile(path, nil, 0o600))
		}
	}
}

// walkOrder lists a tree in the order in which the kubelet changes it.
func walkOrder(t *testing.T, path string) []string {
	t.Helper()
	var order []string
	if info, err := os.Lstat(path); err == nil && info.IsDir() {
		dir, err := os.Open(path)
		must(t, err)
		defer dir.Close()
		names, err := dir.Readdirnames(-1)
		must(t, err)
		for _, name := range names {
			order = append(order, walkOrder(t, filepath.Join(path, name))...)
		}
	}
	return append(order, path)
}

// change gives files the group that they have, as when a pod starts on a volume for the second time.
func change(t *testing.T, paths []string) {
	t.Helper()
	for _, path := range paths {
		must(t, os.Lchown(path, -1, os.Getgid()))
	}
}

// nextTick returns a time of the filesystem's coarse clock that is after all that was changed so far.
func nextTick(t *testing.T) time.Time {
	t.Helper()
	now, path := time.Now(), filepath.Join(t.TempDir(), "tick")
	for {
		must(t, os.WriteFile(path, []byte{0}, 0o600))
		info, err := os.Stat(path)
		must(t, err)
		if info.ModTime().After(now) {
			return info.ModTime()
		}
		time.Sleep(time.Millisecond)
	}
}

func TestShareOfAWalk(t *testing.T) {
	for name, build := range map[string]func(root string){
		"one folder":   func(root string) { fill(t, root, 3000) },
		"even folders": func(root string) { fill(t, root, 5, 5, 40) },
		"data beside lost+found": func(root string) {
			fill(t, filepath.Join(root, "lost+found"), 0)
			fill(t, filepath.Join(root, "db", "base"), 20, 50)
			fill(t, filepath.Join(root, "db"), 10)
			must(t, os.Symlink("/", filepath.Join(root, "link")))
		},
		"uneven folders": func(root string) {
			fill(t, filepath.Join(root, "small"), 100)
			fill(t, filepath.Join(root, "large"), 3, 300)
		},
	} {
		root := t.TempDir()
		build(root)
		order := walkOrder(t, root)
		walked := &tree{root: root, group: int64(os.Getgid()), after: nextTick(t)}
		for done, stride := 0, len(order)/11; done+stride < len(order); done += stride {
			change(t, order[done:done+stride])
			at, truth := walked.locate(t.Context(), func() {}), float64(done+stride)/float64(len(order))
			if at.finished || math.Abs(at.share-truth) > 0.02 {
				t.Errorf("%s: at %.3f the position is %+v", name, truth, at)
			}
		}
		change(t, order)
		if at := walked.locate(t.Context(), func() {}); !at.finished {
			t.Errorf("%s: at the end the position is %+v", name, at)
		}
	}
}

func TestAnotherWriterIsNoWalk(t *testing.T) {
	root := t.TempDir()
	fill(t, root, 100)
	order := walkOrder(t, root)
	walked := &tree{root: root, group: int64(os.Getgid()), after: nextTick(t)}
	change(t, order[20:70])
	if at := walked.locate(t.Context(), func() {}); at != (position{}) {
		t.Errorf("with the middle changed the position is %+v", at)
	}
	must(t, os.WriteFile(order[0], []byte("log line"), 0o600))
	change(t, order[1:20])
	if at := walked.locate(t.Context(), func() {}); at != (position{}) {
		t.Errorf("with the first file written to the position is %+v", at)
	}
}

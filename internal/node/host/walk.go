package host

import (
	"context"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	sampleRounds   = 50
	sampleEvery    = time.Millisecond
	sampledNumbers = 16
	// walkPause is how long a walk may go unseen before it counts as over.
	walkPause = 4 * time.Second
	// createdWithin is how soon after the call the runtime makes a new container's directory.
	createdWithin = 5 * time.Second
)

// imageVolume matches the directory that containerd fills for an image's VOLUME, and captures that of the container.
var imageVolume = regexp.MustCompile(`^(.*?/containers/[0-9a-f]{64})/volumes/[^/]+`)

// volumeOf returns the directory of the volume that a file is in, and that of its pod or container. Both are empty for
// any other file.
func volumeOf(file string) (volume, owner string) {
	for at := range proc.VolumePaths(file) {
		if at.Plugin != "" && at.Name != "" && podUID.MatchString(at.UID) {
			return path.Join(at.PodDir, "volumes", at.Plugin, at.Name), at.PodDir
		}
	}
	if m := imageVolume.FindStringSubmatch(file); m != nil {
		return m[0], m[1]
	}
	return "", ""
}

// walk is what the samples have caught of the runtime in the volumes of one pod or container.
type walk struct {
	evidence.FileWalk
	last     string
	caught   time.Time
	born     time.Time // of the container's directory
	examined bool
}

// sampleWalks watches the runtime's descriptors. A walk keeps each file open for an instant, under the lowest free
// number, so it reads those few numbers many times rather than all of them once.
func (ins *inspection) sampleWalks(ctx context.Context) {
	maps.DeleteFunc(ins.walks, func(_ string, w *walk) bool { return time.Since(w.caught) > walkPause })
	if ins.runtime == nil || !slices.ContainsFunc(ins.steps, mayWalk) {
		return
	}
	open := ins.descriptors(ctx, ins.runtime, maxDaemonDescriptors)
	var numbers []int
	for fd := 0; len(numbers) < sampledNumbers; fd++ {
		// Sockets, pipes and logs stay for long; the source of a copy is in a temporary mount.
		target, used := open[fd]
		if volume, _ := volumeOf(target); !used || volume != "" || strings.Contains(target, "/tmpmounts/") {
			numbers = append(numbers, fd)
		}
	}
	view, pid := ins.view, ins.runtime.PID
	files, _ := ins.samples.Do(ctx, ins.pool, ins.runtime.key(), func() []string { return sample(view, pid, numbers) })
	for _, file := range files {
		volume, owner := volumeOf(file)
		w := ins.walks[owner]
		if w == nil {
			w = &walk{FileWalk: evidence.FileWalk{Since: time.Now()}}
			ins.walks[owner] = w
		}
		if file != w.last {
			w.Files++
			w.last, w.caught, w.Dir = file, time.Now(), safetext.Message(volume)
		}
	}
	for owner, w := range ins.walks {
		if !w.examined && path.Base(path.Dir(owner)) == "containers" {
			w.born, w.examined = ins.births.Do(ctx, ins.pool, owner, func() time.Time { return birth(view.Path(pid, "root"+owner)) })
		}
	}
}

func mayWalk(s evidence.Snapshot) bool {
	return s.Pod.UID != "" && (s.MayHide(step.CreateContainer) ||
		slices.Contains([]step.Name{step.CreateContainer, step.StartContainer, step.RemoveContainer, step.RemovePodSandbox}, s.Step))
}

func sample(view *proc.View, pid int, numbers []int) []string {
	var files []string
	for range sampleRounds {
		for _, fd := range numbers {
			target := view.Descriptor(pid, fd)
			if volume, _ := volumeOf(target); volume != "" && !slices.Contains(files, target) {
				files = append(files, target)
			}
		}
		time.Sleep(sampleEvery)
	}
	return files
}

// birth falls back on the last change where a filesystem keeps no time of birth; a container's directory gets its
// entries at the start.
func birth(dir string) time.Time {
	var st unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_BTIME, &st) == nil && st.Mask&unix.STATX_BTIME != 0 {
		return time.Unix(st.Btime.Sec, int64(st.Btime.Nsec))
	}
	if info, err := os.Stat(dir); err == nil {
		return info.ModTime()
	}
	return time.Time{}
}

// walkOf returns the walk that is on the subject's behalf.
func (ins *inspection) walkOf(s evidence.Subject) *evidence.FileWalk {
	var unlisted []*walk
	for owner, w := range ins.walks {
		name := path.Base(owner)
		if pod, listed := ins.owners[name]; name == s.Pod.UID || listed && pod == s.Pod.UID {
			found := w.FileWalk
			found.Volume = volumeIn(w.Dir, s)
			return &found
		} else if !listed && ins.mayHaveBegun(s, w) {
			unlisted = append(unlisted, w)
		}
	}
	// Nothing on the node links a container to its pod until it has been created. So the walk is the subject's only
	// if there are walks enough for every pod that could have begun it.
	slices.SortFunc(unlisted, func(a, b *walk) int { return a.born.Compare(b.born) })
	for _, w := range unlisted {
		if ins.rivals(s, w) < len(unlisted) {
			return new(w.FileWalk)
		}
	}
	return nil
}

// rivals counts the other pods that could have begun a walk.
func (ins *inspection) rivals(s evidence.Subject, w *walk) int {
	pods := map[string]bool{}
	for _, o := range ins.steps {
		if ins.mayHaveBegun(o.Subject, w) && len(ins.blocked.of(o.Subject, ins.node.Runtime.Pods[o.Pod.UID])) == 0 {
			pods[o.Pod.UID] = true
		}
	}
	if s.MayHide(step.CreateContainer) {
		for uid, held := range ins.node.Runtime.Pods {
			if len(held.Containers) == 0 && hasSandboxSince(held, w.born) && !ins.isSubject[uid] {
				pods[uid] = true
			}
		}
	}
	delete(pods, s.Pod.UID)
	return len(pods)
}

func (ins *inspection) mayHaveBegun(s evidence.Subject, w *walk) bool {
	if w.born.IsZero() {
		return false
	}
	if s.MayHide(step.CreateContainer) {
		held := ins.held(s.Pod.UID)
		return hasSandboxSince(held, w.born) && s.Container != "" &&
			!slices.ContainsFunc(held.Containers, func(c evidence.Container) bool { return c.Name == s.Container && c.State != evidence.Exited })
	}
	// File times come from a coarse clock, which lags by a few milliseconds.
	soonAfter := func(call time.Time) bool {
		return w.born.After(call.Add(-20*time.Millisecond)) && w.born.Before(call.Add(createdWithin))
	}
	return s.Step == step.CreateContainer && (soonAfter(s.Call) || soonAfter(s.Since))
}

func hasSandboxSince(held *evidence.RuntimePod, t time.Time) bool {
	return slices.ContainsFunc(held.Sandboxes, func(s evidence.Sandbox) bool { return s.Ready && s.Created.Before(t) })
}

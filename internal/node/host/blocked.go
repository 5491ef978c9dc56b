package host

import (
	"cmp"
	"context"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
)

const maxBlocked = 4 // for one pod

// blockedIndex finds the threads of the runtime and the kubelet that are asleep on a pod's files. Such a thread
// serves every pod in turn, so only its file tells whom it works for now. Of threads on the same file, it keeps the
// one that has slept longest.
type blockedIndex struct {
	byName  map[string][]evidence.BlockedThread // by each ID in the file's path
	byPlace map[string][]evidence.BlockedThread // by the whole path
}

func indexBlocked(daemons ...evidence.Process) blockedIndex {
	index := blockedIndex{map[string][]evidence.BlockedThread{}, map[string][]evidence.BlockedThread{}}
	for _, p := range daemons {
		for _, t := range slices.SortedStableFunc(slices.Values(p.Threads), func(a, b evidence.Thread) int { return cmp.Compare(b.Asleep, a.Asleep) }) {
			file, b := t.File, evidence.BlockedThread{Of: p.Ref(), Role: p.Role, Thread: t}
			if file == "" || t.Asleep == 0 || slices.ContainsFunc(index.byPlace[file], func(longer evidence.BlockedThread) bool { return longer.Role == p.Role }) {
				continue
			}
			for _, name := range ownersIn(file) {
				if name != "" && len(index.byName[name]) < maxBlocked {
					index.byName[name] = append(index.byName[name], b)
				}
			}
			index.byPlace[file] = append(index.byPlace[file], b)
		}
	}
	return index
}

// ownersIn lists the names in a path that may be a pod's UID or a container's ID. It ends where a volume or a root
// filesystem begins, as the names there are the pod's to choose.
func ownersIn(file string) []string {
	const shortestID = 32
	var names []string
	for name := range strings.SplitSeq(file, "/") {
		if n := len(names); n > 0 && len(names[n-1]) >= shortestID && (strings.HasPrefix(name, "volume") || name == "rootfs") {
			break
		}
		names = append(names, name[strings.LastIndexByte(name, '_')+1:]) // a pod's logs are in NAMESPACE_NAME_UID
	}
	return names
}

// of returns the threads whose file is in one of the pod's directories, or is a host path that it mounts.
func (index blockedIndex) of(s evidence.Subject, held *evidence.RuntimePod) []evidence.BlockedThread {
	if len(index.byPlace) == 0 {
		return nil
	}
	held = cmp.Or(held, &evidence.RuntimePod{})
	var found []evidence.BlockedThread
	add := func(b evidence.BlockedThread, volume string) {
		if len(found) < maxBlocked && !slices.ContainsFunc(found, func(o evidence.BlockedThread) bool { return o.TID == b.TID }) {
			b.Volume = volume
			found = append(found, b)
		}
	}
	for _, id := range append(held.IDs(), s.SandboxID, s.ContainerID, s.Pod.UID) {
		for _, b := range index.byName[id] {
			add(b, volumeIn(b.File, s))
		}
	}
	for _, v := range cmp.Or(s.API, &corev1.Pod{}).Spec.Volumes {
		if v.HostPath == nil {
			continue
		}
		top := path.Clean(v.HostPath.Path)
		for _, subPath := range subPathsOf(s, v.Name) {
			// To resolve a path is to visit each directory on the way.
			for dir := path.Join(top, subPath); len(dir) > 1; dir = path.Dir(dir) {
				for _, b := range index.byPlace[dir] {
					if (proc.Within(dir, top) || b.Mount.Remote || b.Mount.Suspended != "") && needsNow(s, held, v.Name, b.Role, subPath != "") {
						add(b, v.Name)
					}
				}
			}
		}
	}
	return found
}

// subPathsOf lists the directories of a volume that the pod's containers mount. The empty one is the volume itself.
func subPathsOf(s evidence.Subject, volume string) []string {
	paths := []string{""}
	for _, c := range s.Specs() {
		for _, m := range c.VolumeMounts {
			if m.Name == volume && m.SubPath != "" {
				paths = append(paths, m.SubPath)
			}
		}
	}
	return paths
}

// needsNow tells apart pods that share a host path. The kubelet visits it before the sandbox exists, and a subPath just
// before it asks for a container that mounts that. The runtime visits it when it creates such a container.
func needsNow(s evidence.Subject, held *evidence.RuntimePod, volume string, role evidence.Role, subPath bool) bool {
	if role == evidence.AsKubelet && !subPath {
		return len(held.Sandboxes) == 0
	}
	if len(held.Sandboxes) == 0 && s.SandboxID == "" {
		return false
	}
	return slices.ContainsFunc(s.Specs(), func(c corev1.Container) bool {
		runs := slices.ContainsFunc(held.Containers, func(o evidence.Container) bool { return o.Name == c.Name && o.State == evidence.Running })
		return evidence.Uses(c, volume) && !runs && (s.Container == "" || s.Container == c.Name)
	})
}

// volumeIn returns the name of the subject's volume that a file is in, if any.
func volumeIn(file string, s evidence.Subject) string {
	for at := range proc.VolumePaths(file) {
		if at.UID == s.Pod.UID {
			return at.Name
		}
	}
	return ""
}

const (
	sampleRounds   = 50
	sampleEvery    = time.Millisecond
	sampledNumbers = 16
	// walkPause is how long a walk may go unseen before it counts as over.
	walkPause = 4 * time.Second
	// createdWithin is how soon after the call the runtime makes a new container's directory.
	createdWithin = 5 * time.Second
	// fileClockLag is how much too early a file's times can be, as they come from a coarse clock.
	fileClockLag = 20 * time.Millisecond
)

// imageVolume matches the directory that containerd fills for an image's VOLUME, and captures that of the container.
var imageVolume = lazy.Regexp(`^(.*?/containers/[0-9a-f]{64})/volumes/[^/]+`)

// volumeOf returns the directory of the volume that a file is in, and that of its pod or container. Both are empty for
// any other file.
func volumeOf(file string) (volume, owner string) {
	for at := range proc.VolumePaths(file) {
		if at.Plugin != "" && at.Name != "" && podUID().MatchString(at.UID) {
			return path.Join(at.PodDir, "volumes", at.Plugin, at.Name), at.PodDir
		}
	}
	if m := imageVolume().FindStringSubmatch(file); m != nil {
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
	soonAfter := func(call time.Time) bool {
		return w.born.After(call.Add(-fileClockLag)) && w.born.Before(call.Add(createdWithin))
	}
	return s.Step == step.CreateContainer && (soonAfter(s.Call) || soonAfter(s.Since))
}

func hasSandboxSince(held *evidence.RuntimePod, t time.Time) bool {
	return slices.ContainsFunc(held.Sandboxes, func(s evidence.Sandbox) bool { return s.Ready && s.Created.Before(t) })
}

// readSpools finds none while the disk does not answer.
func (ins *inspection) readSpools(ctx context.Context) []evidence.Pull {
	pattern := ins.node.Runtime.Profile().Spools
	if pattern == "" || ins.runtime == nil || len(ins.steps) == 0 {
		return nil
	}
	pid := ins.runtime.PID
	spools, _ := ins.spools.Do(ctx, ins.pool, ins.runtime.key(), func() []evidence.Pull { return scanSpools(ins.view, pid, pattern) })
	return spools
}

// scanSpools reads only the sizes of the layers, and which of them the runtime has open.
func scanSpools(view *proc.View, pid int, pattern string) (spools []evidence.Pull) {
	root := view.Path(pid, "root")
	dirs, _ := filepath.Glob(root + pattern) // the pattern is valid
	for _, dir := range dirs {
		began := birth(dir).Add(fileClockLag)
		spool := evidence.Pull{ID: path.Base(dir), Since: began, Idle: max(time.Since(began), 0)}
		open := map[string]proc.OpenFile{}
		for fd, target := range view.Descriptors(pid, maxDaemonDescriptors) {
			if path.Dir(target) == strings.TrimPrefix(dir, root) {
				open[path.Base(target)] = view.OpenFile(pid, fd)
			}
		}
		files, _ := os.ReadDir(dir) // the pull may have ended
		for _, file := range files {
			if info, err := file.Info(); err == nil {
				spool.Layers = append(spool.Layers, evidence.Layer{Done: info.Size(), Held: open[file.Name()].Writes, Unpacking: open[file.Name()].Reads})
				spool.Idle = min(spool.Idle, max(time.Since(info.ModTime()), 0))
			}
		}
		spools = append(spools, spool)
	}
	return spools
}

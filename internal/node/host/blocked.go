package host

import (
	"cmp"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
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

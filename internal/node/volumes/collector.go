// Package volumes reads the kubelet's directory to find out which volume a pod is waiting for.
//
// Any filesystem may be dead, and a call into it may never return. So an inspection can leave any read
// behind, and none is repeated while an earlier one is outstanding.
package volumes

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// patience is the longest that Gather waits for each of its rounds of reads. A later result serves the next call.
	patience = 300 * time.Millisecond
	// staleAfter is how long a survey stands in for a later one that has not ended.
	staleAfter = 15 * time.Second
	// forgetAfter is how long a volume that nobody asks about is remembered.
	forgetAfter = 2 * time.Minute
	// maxReads bounds the threads that dead filesystems can hold.
	maxReads = 32
)

// Collector inspects volumes. Only BlockedSince is safe for concurrent use.
type Collector struct {
	// closed ends the reads that are still able to end.
	closed context.Context
	// The survey is in no pool, so that dead volumes do not keep it from running.
	volumePool *try.Pool

	survey try.One[*survey]
	walks  map[string]*walk
}

// New returns a Collector whose reads end with ctx, but for those on a dead filesystem.
func New(ctx context.Context) *Collector {
	return &Collector{closed: ctx, volumePool: try.NewPool(maxReads), walks: map[string]*walk{}}
}

// BlockedSince returns when the oldest outstanding read began; zero if there is none.
func (co *Collector) BlockedSince() time.Time { return try.Oldest(&co.survey, co.volumePool) }

// Gather finds each step's Volumes. It returns what it has when ctx ends.
func (co *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	kubelet, now := in.Node.Kubelet, in.Node.Now
	// A read that is outstanding is kept, or it would be repeated.
	defer maps.DeleteFunc(co.walks, func(_ string, w *walk) bool { return !w.Outstanding() && now.Sub(w.asked) > forgetAfter })
	stages := make([]stage, len(in.Steps))
	var uids []string
	for i, s := range in.Steps {
		if stages[i] = stageOf(in.Node, s.Subject); stages[i] != elsewhere {
			uids = append(uids, s.Pod.UID)
		}
	}
	if len(uids) == 0 || kubelet.PID == 0 || kubelet.RootDir == "" {
		return nil, nil
	}

	if co.survey.Start(nil, func() *survey { return takeSurvey(co.closed, view, kubelet, uids, now) }) {
		try.WaitAll(ctx, patience, &co.survey)
	}
	seen, _ := co.survey.Latest()
	if seen == nil || now.Sub(seen.at) > staleAfter {
		return nil, errors.New("the kubelet's directory or its mounts cannot be read")
	}

	var started []try.Waiter
	for i, s := range in.Steps {
		if pod := seen.pods[s.Pod.UID]; pod != nil && (stages[i] == settingUp || stages[i] == abandoning) {
			started = append(started, co.startWalks(seen, pod, s.Subject, now)...)
		}
	}
	try.WaitAll(ctx, patience, started...)
	if co.volumePool.Full() {
		err = errors.New("so many reads of volumes are blocked that no more are tried")
	}

	return func(to *evidence.Inspection) {
		for i, s := range in.Steps {
			if pod := seen.pods[s.Pod.UID]; pod != nil {
				to.Steps[i].Volumes = co.volumesOf(pod, s.Subject, stages[i], now)
			}
		}
	}, err
}

func (co *Collector) volumesOf(pod *podDir, s evidence.Subject, at stage, now time.Time) (found evidence.Volumes) {
	var silent []evidence.Volume
	if at == settingUp || at == abandoning {
		found.Began = pod.made
		found.Walks, silent = co.readWalks(pod, s, now)
	}
	if at == settingUp {
		found.Unready = slices.Concat(silent, unready(pod, s))
	}
	if at == tearingDown || at == abandoning {
		found.Unreleased, found.SomeRemoved = unreleased(pod, s), pod.emptyPlugin
	}
	return found
}

// stage is what the kubelet may be doing with a pod's volumes.
type stage int

const (
	elsewhere stage = iota
	settingUp
	tearingDown
	// abandoning is for a deleted pod that has no sandbox. If it never had one, a walk may still have to end.
	abandoning
)

func stageOf(node *evidence.Node, s evidence.Subject) stage {
	if !s.MayWaitForVolumes() || s.Pod.UID == "" || node.Runtime.Listed.IsZero() && s.Step == step.KubeletWait {
		return elsewhere
	}
	held := evidence.Snapshot{Subject: s, Node: node}.InRuntime()
	switch {
	case held.Alive():
		return elsewhere
	case s.Deleting && s.API != nil && len(held.Sandboxes) == 0:
		return abandoning
	case s.Deleting:
		return tearingDown
	case s.API != nil && !evidence.Finished(s.API):
		return settingUp
	default:
		return elsewhere
	}
}

const (
	csiPlugin      = "kubernetes.io~csi"
	nfsPlugin      = "kubernetes.io~nfs"
	emptyDirPlugin = "kubernetes.io~empty-dir"
	// maxNames is far more than a pod has volumes, or a kubelet open files.
	maxNames = 1 << 16
)

// survey is one pass over the kubelet's directory, mounts and open files. It lists the directories that hold mount points,
// and never touches what is mounted.
type survey struct {
	at time.Time
	// root leads to the kubelet's own view of the files, which may be a container's.
	root           string
	kubelet        int
	kubeletStarted time.Time
	// pods has those whose directory the kubelet has made, by UID.
	pods map[string]*podDir
}

type podDir struct {
	path    string
	made    time.Time
	volumes []*volumeDir
	// emptyPlugin is set when a plugin's directory holds no volume. The kubelet leaves that when it removes the last.
	emptyPlugin bool
}

// volumeDir is pods/<uid>/volumes/<plugin>/<name>, or the same under volumeDevices. The name is the one in the
// pod's spec, except that a claim's is that of its PersistentVolume.
type volumeDir struct {
	plugin, name string
	// path is where the volume's files are.
	path   string
	device bool
	// filesystem is the type of what is mounted at path or, failing that, of a subPath or any other mount within.
	filesystem string
	mounted    bool
	readOnly   bool
	// open is set when the kubelet has something within it open.
	open bool
	// published is when the kubelet last asked a CSI driver to mount it.
	published time.Time
	csi       evidence.CSIVolume
}

// takeSurvey returns nil if the kubelet cannot be read.
func takeSurvey(ctx context.Context, view *proc.View, kubelet evidence.Kubelet, uids []string, now time.Time) *survey {
	s := &survey{at: now, kubelet: kubelet.PID, root: view.Path(kubelet.PID, "root"), pods: map[string]*podDir{}}
	if stat, ok := view.Stat(kubelet.PID); ok {
		s.kubeletStarted = proc.BootTime().Add(stat.Start).Truncate(time.Second)
	}
	for _, uid := range uids {
		if ctx.Err() != nil {
			return nil
		}
		if s.pods[uid] != nil || uid != filepath.Base(uid) || uid == ".." {
			continue
		}
		if pod, err := s.readPod(filepath.Join(kubelet.RootDir, "pods", uid)); err == nil {
			s.pods[uid] = pod
		}
	}
	if len(s.pods) == 0 {
		return s
	}

	mounts := view.Mounts(kubelet.PID)
	if len(mounts) == 0 {
		return nil
	}
	for _, m := range mounts {
		if v, top := s.find(m.Point); v != nil && (top || !v.mounted) {
			v.filesystem, v.mounted, v.readOnly = m.Type, top, top && m.ReadOnly
		}
	}
	for _, target := range view.Descriptors(kubelet.PID, maxNames) {
		if v, _ := s.find(target); v != nil {
			v.open = true
		}
	}
	return s
}

func (s *survey) readPod(path string) (*podDir, error) {
	// The kubelet makes this directory with the pod's, and puts only the directories of plugins in it.
	_, unmade := os.Lstat(filepath.Join(s.root, path, "volumes"))
	info, err := os.Lstat(filepath.Join(s.root, path))
	if err := cmp.Or(unmade, err); err != nil {
		return nil, err
	}
	// The kernel's tables have the directory under its real name.
	if resolved, err := filepath.EvalSymlinks(filepath.Join(s.root, path)); err == nil {
		path = strings.TrimPrefix(resolved, s.root)
	}
	pod := &podDir{path: path, made: info.ModTime()}
	for _, area := range []string{"volumes", "volumeDevices"} {
		plugins, err := names(filepath.Join(s.root, path, area))
		if err != nil {
			return nil, err
		}
		for _, plugin := range plugins {
			dirs, err := names(filepath.Join(s.root, path, area, plugin))
			if err != nil {
				return nil, err
			}
			pod.emptyPlugin = pod.emptyPlugin || len(dirs) == 0
			for _, name := range dirs {
				v := &volumeDir{plugin: plugin, name: name, path: filepath.Join(path, area, plugin, name), device: area != "volumes"}
				if plugin == csiPlugin && !v.device {
					v.csi, v.published = readVolumeData(filepath.Join(s.root, v.path, "vol_data.json"))
					v.path = filepath.Join(v.path, "mount")
				}
				pod.volumes = append(pod.volumes, v)
			}
		}
	}
	return pod, nil
}

// readVolumeData reads the note that the kubelet writes beside a CSI volume before each NodePublishVolume.
func readVolumeData(path string) (volume evidence.CSIVolume, written time.Time) {
	const maxSize = 64 << 10
	info, err := os.Lstat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxSize {
		return volume, written
	}
	var data struct{ DriverName, VolumeHandle string }
	if content, err := os.ReadFile(path); err == nil && json.Unmarshal(content, &data) == nil {
		volume = evidence.CSIVolume{Driver: data.DriverName, Handle: data.VolumeHandle}
	}
	return volume, info.ModTime()
}

// find returns the volume that path lies in, if it is one of a surveyed pod, and whether path is the volume itself.
// A path that only ends alike is a copy, as in a container that has the kubelet's directory mounted.
func (s *survey) find(path string) (volume *volumeDir, top bool) {
	for at := range proc.VolumePaths(path) {
		if pod := s.pods[at.UID]; pod != nil && at.Name != "" && at.PodDir == pod.path {
			for _, v := range pod.volumes {
				if v.name == at.Name && (at.Plugin == "" || at.Plugin == v.plugin) {
					if at.Plugin == csiPlugin {
						return v, at.Rest == "/mount"
					}
					return v, at.Plugin != "" && at.Rest == ""
				}
			}
			break
		}
	}
	return nil, false
}

// names lists a directory, sorted, without looking at its entries. One that does not exist is empty.
func names(path string) ([]string, error) {
	dir, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	list, err := dir.Readdirnames(maxNames)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	slices.Sort(list)
	return list, nil
}

// unready returns the volumes that the pod needs and that its directory lacks.
func unready(pod *podDir, s evidence.Subject) []evidence.Volume {
	var volumes []evidence.Volume
	for _, spec := range evidence.NeededVolumes(s.API) {
		v, mounts := evidence.VolumeOf(s.API, spec)
		if v.Kind == "" || v.Kind == evidence.HostPathVolume || s.Claims[spec.Name].HostPath {
			continue
		}
		dir := dirOf(pod, s, spec)
		v.CSI = csiOf(s, spec, dir)
		switch bound, known := s.Claims[spec.Name]; {
		case dir != nil && (dir.mounted || dir.device || !mounts):
			continue
		case dir != nil:
			v.State, v.Path = evidence.VolumeUnmounted, dir.path
		case v.Kind != evidence.ClaimVolume:
			v.State, v.Path = evidence.VolumeAbsent, filepath.Join(pod.path, "volumes", "*", spec.Name)
		case !known && len(unnamedDirs(pod, s)) > 0:
			continue // any directory without a name may be that of a claim whose volume is not known
		default:
			v.State, v.Path = evidence.VolumeAbsent, filepath.Join(pod.path, "volumes", "*", cmp.Or(bound.Name, "*"))
		}
		volumes = append(volumes, v)
	}
	for _, dir := range unnamedDirs(pod, s) {
		if v := volumeOf(pod, s, dir); !dir.mounted && !dir.device && v.Kind != evidence.ClaimVolume {
			volumes = append(volumes, v)
		}
	}
	return volumes
}

// unreleased returns the volumes that the pod's directory still has.
func unreleased(pod *podDir, s evidence.Subject) []evidence.Volume {
	var volumes []evidence.Volume
	for _, dir := range pod.volumes {
		v := volumeOf(pod, s, dir)
		if dir.filesystem == "" && dir.open && dir.plugin == emptyDirPlugin {
			v.State = evidence.VolumeEmptying
		}
		volumes = append(volumes, v)
	}
	return volumes
}

// csiOf goes by the pod's spec and the API until the volume has a directory, which may be nil.
func csiOf(s evidence.Subject, spec *corev1.Volume, dir *volumeDir) evidence.CSIVolume {
	switch {
	case dir != nil && dir.csi.Driver != "":
		return dir.csi
	case spec.CSI != nil:
		return evidence.CSIVolume{Driver: spec.CSI.Driver}
	}
	return s.Claims[spec.Name].CSI
}

func isClaim(spec *corev1.Volume) bool {
	return spec.PersistentVolumeClaim != nil || spec.Ephemeral != nil
}

// dirOf returns the directory of a volume, if it has one and that can be told.
func dirOf(pod *podDir, s evidence.Subject, spec *corev1.Volume) *volumeDir {
	if !isClaim(spec) {
		return pod.dir(spec.Name)
	}
	if bound, known := s.Claims[spec.Name]; known {
		return pod.dir(bound.Name)
	}
	// One claim whose volume is not known, and one directory that no volume accounts for, belong together.
	unknown := slices.DeleteFunc(evidence.NeededVolumes(s.API), func(v *corev1.Volume) bool { return !isClaim(v) || s.Claims[v.Name].Name != "" })
	if dirs := unnamedDirs(pod, s); len(unknown) == 1 && unknown[0] == spec && len(dirs) == 1 {
		return dirs[0]
	}
	return nil
}

func (p *podDir) dir(name string) *volumeDir {
	if at := slices.IndexFunc(p.volumes, func(v *volumeDir) bool { return v.name == name }); at >= 0 {
		return p.volumes[at]
	}
	return nil
}

// unnamedDirs returns the directories whose name is neither a volume's nor known to be a claim's.
func unnamedDirs(pod *podDir, s evidence.Subject) []*volumeDir {
	named := map[string]bool{}
	for i := range s.API.Spec.Volumes {
		if spec := &s.API.Spec.Volumes[i]; isClaim(spec) {
			named[s.Claims[spec.Name].Name] = true
		} else {
			named[spec.Name] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(pod.volumes), func(v *volumeDir) bool { return named[v.name] })
}

// volumeOf describes a directory, in the terms of the pod's spec where it can.
func volumeOf(pod *podDir, s evidence.Subject, dir *volumeDir) evidence.Volume {
	v := evidence.Volume{Name: dir.name, CSI: dir.csi}
	if s.API != nil {
		for i := range s.API.Spec.Volumes {
			if spec := &s.API.Spec.Volumes[i]; dirOf(pod, s, spec) == dir {
				v, _ = evidence.VolumeOf(s.API, spec)
				v.CSI = csiOf(s, spec, dir)
				break
			}
		}
	}
	if v.Kind == "" && dir.plugin == emptyDirPlugin {
		v.Kind = evidence.EmptyDirVolume
	}
	v.Path, v.Filesystem, v.State = dir.path, dir.filesystem, evidence.VolumeUnmounted
	if dir.filesystem != "" {
		v.State = evidence.VolumeMounted
	}
	return v
}

// writtenByKubelet reports whether the plugin's volumes hold only a few files from the API server.
func writtenByKubelet(plugin string) bool {
	return slices.Contains([]string{"secret", "configmap", "projected", "downward-api"}, strings.TrimPrefix(plugin, "kubernetes.io~"))
}

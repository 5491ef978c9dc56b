package volumes

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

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

package volumes

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// hostPath finds out whether a path is missing.
type hostPath = pathRead[bool]

// requiredPaths returns the hostPath volumes that the kubelet refuses to set up while they do not exist.
func requiredPaths(pod *corev1.Pod) []*corev1.Volume {
	required := []corev1.HostPathType{corev1.HostPathDirectory, corev1.HostPathFile, corev1.HostPathSocket, corev1.HostPathCharDev, corev1.HostPathBlockDev}
	return slices.DeleteFunc(evidence.NeededVolumes(pod), func(v *corev1.Volume) bool {
		return v.HostPath == nil || v.HostPath.Type == nil || !slices.Contains(required, *v.HostPath.Type)
	})
}

func (co *Collector) startHostPaths(view *proc.View, seen *survey, pod *corev1.Pod, now time.Time) []try.Waiter {
	var started []try.Waiter
	for _, v := range requiredPaths(pod) {
		path := filepath.Clean("/" + v.HostPath.Path)
		h := co.hostPaths[path]
		if h != nil && h.asked.Equal(now) {
			continue
		}
		if h == nil {
			h = &hostPath{}
			co.hostPaths[path] = h
		}
		h.asked = now
		if h.Start(co.volumePool, func() bool {
			if !system(view.Resolve(seen.kubelet, seen.mounts, path)) {
				return false
			}
			_, err := os.Stat(filepath.Join(seen.root, path))
			return errors.Is(err, fs.ErrNotExist)
		}) {
			started = append(started, h)
		}
	}
	return started
}

func (co *Collector) missingHostPaths(pod *corev1.Pod) []evidence.Volume {
	var volumes []evidence.Volume
	for _, v := range requiredPaths(pod) {
		path := filepath.Clean("/" + v.HostPath.Path)
		if h := co.hostPaths[path]; h != nil {
			if missing, _ := h.Latest(); missing {
				volumes = append(volumes, evidence.Volume{Name: v.Name, Kind: evidence.HostPathVolume, State: evidence.VolumeAbsent, Path: path})
			}
		}
	}
	return volumes
}

// system reports whether it is one of the node's own filesystems, which cannot be a volume that hangs.
func system(m proc.Mount) bool {
	return m.System() || m.Type == "devtmpfs" || m.Type == "sysfs" || m.Point == ""
}

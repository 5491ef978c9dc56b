package volumes

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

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

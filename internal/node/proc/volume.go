package proc

import (
	"iter"
	"strings"
)

// A VolumePath is a path in one of the kubelet's directories for a pod's volumes: pods/UID/volumes/PLUGIN/NAME,
// pods/UID/volume-subpaths/NAME or pods/UID/volumeDevices.
type VolumePath struct {
	// PodDir is the path up to and including the UID.
	PodDir, UID string
	// Name is empty for a device, and for a path that ends above a volume. Plugin is empty for a subPath too.
	Plugin, Name string
	// Rest is what follows Name, from the slash on.
	Rest string
}

// VolumePaths parses a path from the kernel, in which the kubelet's directory may go by another name than its configured
// one. So it yields a reading for each "pods" in the path. Only the first that names a known pod can be trusted, as a
// pod chooses the names within its volumes.
func VolumePaths(file string) iter.Seq[VolumePath] {
	return func(yield func(VolumePath) bool) {
		for rest := file; ; {
			_, after, found := strings.Cut(rest, "/pods/")
			if !found {
				return
			}
			rest = file[len(file)-len(after)-1:]
			uid, below, _ := strings.Cut(after, "/")
			if uid == "" || !strings.HasPrefix(below, "volume") {
				continue
			}
			at := VolumePath{PodDir: strings.TrimSuffix(file, "/"+below), UID: uid}
			switch area, below, _ := strings.Cut(below, "/"); area {
			case "volumes":
				at.Plugin, below, _ = strings.Cut(below, "/")
				fallthrough
			case "volume-subpaths":
				at.Name, _, _ = strings.Cut(below, "/")
				at.Rest = below[len(at.Name):]
			}
			if !yield(at) {
				return
			}
		}
	}
}

func inVolume(file string) bool {
	for range VolumePaths(file) {
		return true
	}
	return false
}

package diagnose

import (
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// volumeTitle names the volume to the pod's users.
func volumeTitle(v evidence.Volume) string {
	title := "volume " + safetext.Name(v.Name)
	switch {
	case v.Source != "":
		return fmt.Sprintf("%s (%s %s)", title, v.Kind, safetext.Name(v.Source))
	case v.Kind != "":
		return fmt.Sprintf("%s (%s)", title, v.Kind)
	}
	return title
}

// allVolumeFacts lists all that was seen of the volumes, whether or not it proves anything.
func allVolumeFacts(v evidence.Volumes) []Fact {
	volumes := slices.Concat(unready(v), v.Unreleased)
	for _, walk := range v.Walks {
		volumes = append(volumes, walk.Volume)
	}
	return volumeFacts(volumes)
}

func volumeFacts(volumes []evidence.Volume) []Fact {
	const maxVolumes = 5
	var facts []Fact
	for _, v := range volumes[:min(len(volumes), maxVolumes)] {
		path := safetext.Message(v.Path)
		text := fmt.Sprintf("%s: %s %s", safetext.Name(v.Name), path, v.State)
		if v.Filesystem != "" {
			text += " (" + safetext.Name(v.Filesystem) + ")"
		}
		facts = append(facts, Fact{Text: text, Path: path})
	}
	return facts
}

// mountHelpers shows the mount and umount commands that the kubelet has long been waiting for.
func mountHelpers(s evidence.Snapshot) []Fact {
	var facts []Fact
	for tree := range s.Host.Heads(evidence.AsMounter) {
		if s.Node.Now.Sub(tree[0].Started) >= hangsAfter {
			facts = append(facts, chainOf(tree).facts(s)...)
		}
	}
	return facts
}

// moreVolumes ends a summary that names the first of volumes.
func moreVolumes(volumes []evidence.Volume) string {
	if len(volumes) == 1 {
		return ""
	}
	return fmt.Sprintf(", and the kubelet waits for %d more", len(volumes)-1)
}

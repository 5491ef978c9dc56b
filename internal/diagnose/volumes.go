package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// volumeTitle names the volume to the pod's users.
func volumeTitle(v evidence.Volume) string {
	return withDetail("volume "+safetext.Name(v.Name), strings.TrimSpace(string(v.Kind)+" "+safetext.Name(v.Source)))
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
		text := fmt.Sprintf("%s: %s %s", safetext.Name(v.Name), cmp.Or(path, "its path"), cmp.Or(v.State, "has failed the kubelet's check"))
		facts = append(facts, Fact{Text: withDetail(text, safetext.Name(v.Filesystem)), Path: path})
	}
	return facts
}

// mountHelper follows the mount or umount command that the kubelet has long been waiting for; nil if there is none.
func mountHelper(s evidence.Snapshot) waitfor.Path {
	for _, tree := range s.Host.Trees(evidence.AsMounter) {
		if s.Node.Now.Sub(tree[0].Started) >= hangsAfter {
			return pathFrom(s, tree[0])
		}
	}
	return nil
}

// whyNot adds to the cause of a volume what its mount helper waits for, or else what the kubelet has logged.
func (c Cause) whyNot(s evidence.Snapshot) Cause {
	if path := mountHelper(s); path != nil {
		c.Summary += "; its mount helper " + waitOf(s, path)
		return c.along(s, path)
	}
	if q, ok := loggedFailure(s); ok {
		c.Summary += "; the kubelet says: " + q.Text
	}
	return c
}

// moreVolumes ends a summary that names the first of volumes.
func moreVolumes(volumes []evidence.Volume) string {
	return when(len(volumes) > 1, fmt.Sprintf(", and the kubelet waits for %d more", len(volumes)-1))
}

// Package plugins finds the programs that the kubelet and the runtime call on a pod's behalf. It has a collector for each
// kind, of which only BlockedSince is safe for concurrent use.
package plugins

import (
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func adding(plugins []evidence.Plugin) func(*evidence.Inspection) {
	return func(to *evidence.Inspection) { to.Node.Plugins = slices.Concat(to.Node.Plugins, plugins) }
}

// Package plugins finds the programs that the kubelet and the runtime call on a pod's behalf. It has a collector for each
// kind. Those that read files can block, and are to be run in the background.
package plugins

import (
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func adding(plugins []evidence.Plugin) func(*evidence.Inspection) {
	return func(to *evidence.Inspection) { to.Node.Plugins = slices.Concat(to.Node.Plugins, plugins) }
}

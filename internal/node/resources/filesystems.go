package resources

import (
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func filesystemMeters(node *evidence.Node) (meters []meter) {
	layout := node.Runtime.Layout
	if node.Runtime.Name == "cri-o" {
		layout.Root = "/var/lib/containers/storage" // It does not say, and this is its default.
	}
	for _, f := range []struct {
		dir   string
		scope evidence.Scope
	}{
		{layout.Root, evidence.RuntimeRoot},
		{layout.State, evidence.RuntimeState},
		{"/run", evidence.RuntimeState}, // network namespaces, shims' sockets and runc's state are always there
		{node.Kubelet.RootDir, evidence.KubeletRoot},
		{evidence.PodLogsDir, evidence.PodLogs},
	} {
		if filepath.IsAbs(f.dir) {
			meters = append(meters, meter{f.dir, 0, func() []evidence.Resource { return filesystem(f.dir, f.scope) }})
		}
	}
	return meters
}

// filesystem leaves out what has no limit, such as the inodes of Btrfs, and a read-only image, which is always full.
func filesystem(dir string, scope evidence.Scope) (found []evidence.Resource) {
	var fs unix.Statfs_t
	if unix.Statfs(dir, &fs) != nil || fs.Flags&unix.ST_RDONLY != 0 {
		return nil
	}
	point, scopes := mountPoint(dir), []evidence.Scope{scope}
	bytes := func(blocks uint64) int64 { return int64(blocks * uint64(fs.Frsize)) }
	if fs.Blocks > 0 {
		found = append(found, evidence.Resource{
			Kind: evidence.Space, Scopes: scopes, Path: point,
			Used: bytes(fs.Blocks - fs.Bfree), Total: bytes(fs.Blocks), Reserved: bytes(fs.Bfree - fs.Bavail),
		})
	}
	if total := int64(fs.Files); total > 0 {
		found = append(found, evidence.Resource{Kind: evidence.Inodes, Scopes: scopes, Path: point, Used: total - int64(fs.Ffree), Total: total})
	}
	return found
}

// mountPoint climbs as df does. That is far cheaper than the mount table of a node with many pods.
func mountPoint(dir string) string {
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		dir = resolved
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		var here, above unix.Stat_t
		if unix.Stat(dir, &here) != nil || unix.Stat(filepath.Dir(dir), &above) != nil || here.Dev != above.Dev {
			break
		}
	}
	return dir
}

package resources

import (
	"bufio"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// maxDescriptors bounds the search of one process.
const maxDescriptors = 20_000

// descriptors measures the runtime's limit and the kernel's.
func descriptors(view *proc.View, runtime int) (found []evidence.Resource) {
	if open, limit := view.OpenFiles(runtime); limit > 0 {
		found = append(found, evidence.Resource{
			Kind: evidence.Descriptors, Scopes: []evidence.Scope{evidence.OfRuntime}, Path: view.Path(runtime, "limits"),
			Used: open, Total: limit,
		})
	}
	open, _, _ := strings.Cut(proc.Text(view.NodePath("sys/fs/file-nr")), "\t")
	return append(found, limited(evidence.Descriptors, evidence.OfNode, view.NodePath("sys/fs/file-max"), number(open), evidence.Consumer{})...)
}

// inotify counts what the runtime's user has, as the limits are for each user. The kernel shows no total.
func inotify(view *proc.View, runtime int) []evidence.Resource {
	const effective = 1
	user, ok := view.Status(runtime)
	if !ok {
		return nil
	}
	var instances, watches evidence.Resource
	count := func(r *evidence.Resource, pid int, used int64) {
		if r.Used += used; used > r.Top.Used {
			r.Top = evidence.Consumer{Process: view.Ref(pid), Used: used}
		}
	}
	for _, pid := range view.PIDs() {
		if status, ok := view.Status(pid); !ok || status.UIDs[effective] != user.UIDs[effective] {
			continue
		}
		var own, watched int64
		for fd, target := range view.Descriptors(pid, maxDescriptors) {
			if target == "anon_inode:inotify" {
				own, watched = own+1, watched+watchesIn(view.Path(pid, "fdinfo/"+strconv.Itoa(fd)))
			}
		}
		count(&instances, pid, own)
		count(&watches, pid, watched)
	}
	return slices.Concat(
		limited(evidence.InotifyInstances, evidence.OfNode, view.NodePath("sys/fs/inotify/max_user_instances"), instances.Used, instances.Top),
		limited(evidence.InotifyWatches, evidence.OfNode, view.NodePath("sys/fs/inotify/max_user_watches"), watches.Used, watches.Top))
}

func watchesIn(fdinfo string) (count int64) {
	f, err := os.Open(fdinfo)
	if err != nil {
		return 0
	}
	defer f.Close()
	for lines := bufio.NewScanner(f); lines.Scan(); {
		if strings.HasPrefix(lines.Text(), "inotify wd:") {
			count++
		}
	}
	return count
}

package resources

import (
	"bufio"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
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
	open, _, _ := strings.Cut(text(view.NodePath("sys/fs/file-nr")), "\t")
	return append(found, limited(evidence.Descriptors, evidence.OfNode, view.NodePath("sys/fs/file-max"), number(open), evidence.Consumer{})...)
}

// inotify counts what the runtime's user has, as the limits are for each user. The kernel shows no total.
func inotify(view *proc.View, runtime int) []evidence.Resource {
	const effective = 1
	user, err := view.UIDs(runtime)
	if err != nil {
		return nil
	}
	var instances, watches tally
	for _, pid := range view.PIDs() {
		if uids, err := view.UIDs(pid); err != nil || uids[effective] != user[effective] {
			continue
		}
		var own, watched int64
		for fd, target := range view.Descriptors(pid, maxDescriptors) {
			if target == "anon_inode:inotify" {
				own, watched = own+1, watched+watchesIn(view.Path(pid, "fdinfo/"+strconv.Itoa(fd)))
			}
		}
		if own > 0 {
			stat, _ := view.Stat(pid)
			who := evidence.ProcessRef{PID: pid, Name: safetext.Name(stat.Comm)}
			instances.add(who, own)
			watches.add(who, watched)
		}
	}
	return slices.Concat(
		limited(evidence.InotifyInstances, evidence.OfNode, view.NodePath("sys/fs/inotify/max_user_instances"), instances.sum, instances.top),
		limited(evidence.InotifyWatches, evidence.OfNode, view.NodePath("sys/fs/inotify/max_user_watches"), watches.sum, watches.top))
}

type tally struct {
	sum int64
	top evidence.Consumer
}

func (t *tally) add(who evidence.ProcessRef, used int64) {
	if t.sum += used; used > t.top.Used {
		t.top = evidence.Consumer{Process: who, Used: used}
	}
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

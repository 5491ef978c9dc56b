// Package resources measures what a node can run out of. Its filesystems take a few system calls, and are always
// measured; the rest is counted only while a step may lack it.
package resources

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"maps"
	"math/big"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/lazy"
)

const (
	// A count that reads every lease or every descriptor stands for this long.
	leasesGap, inotifyGap = 2 * time.Second, 30 * time.Second
	// late is for how long after that a measurement is used while the next has not ended.
	late = 10 * time.Second
	// maxBlocked is more than there are meters, but for directories that have moved.
	maxBlocked = 16
)

// A Collector measures the node. Only BlockedSince is safe for concurrent use.
type Collector struct {
	pool  *try.Pool
	reads map[string]*try.One[[]evidence.Resource]
}

// A meter is one read that may block. It is repeated after gap.
type meter struct {
	name string
	gap  time.Duration
	read func() []evidence.Resource
}

// New returns a Collector for the node that it runs on.
func New() *Collector {
	return &Collector{pool: try.NewPool(maxBlocked), reads: map[string]*try.One[[]evidence.Resource]{}}
}

// BlockedSince returns when the oldest outstanding read began; zero if there is none.
func (co *Collector) BlockedSince() time.Time { return try.Oldest(co.pool) }

// Gather finds Node.Resources. It follows the collector of processes.
func (co *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	found, err := co.measure(ctx, metersFor(view, in))
	return func(to *evidence.Inspection) { to.Node.Resources = found }, err
}

// measure waits for a read only once, so that a dead mount does not slow every inspection.
func (co *Collector) measure(ctx context.Context, meters []meter) (found []evidence.Resource, err error) {
	var started []try.Waiter
	for _, m := range meters {
		read := cmp.Or(co.reads[m.name], &try.One[[]evidence.Resource]{})
		co.reads[m.name] = read
		if _, ended := read.Latest(); time.Since(ended) >= m.gap && read.Start(co.pool, m.read) {
			started = append(started, read)
		}
	}
	for _, read := range started {
		read.Wait(ctx)
	}
	for _, m := range meters {
		if resources, ended := co.reads[m.name].Latest(); time.Since(ended) < m.gap+late {
			found = merge(found, resources)
		} else {
			err = errors.New("cannot measure " + m.name)
		}
	}
	return found, err
}

// merge makes one resource of a filesystem that serves several scopes.
func merge(all, more []evidence.Resource) []evidence.Resource {
	for _, r := range more {
		i := slices.IndexFunc(all, func(o evidence.Resource) bool { return o.Kind == r.Kind && o.Path == r.Path && o.Range == r.Range })
		if i < 0 {
			all = append(all, r)
		} else if !slices.Contains(all[i].Scopes, r.Scopes[0]) {
			all[i].Scopes = slices.Concat(all[i].Scopes, r.Scopes)
		}
	}
	return all
}

func metersFor(view *proc.View, in evidence.Inspection) []meter {
	node, runtime := in.Node, in.Node.Host.Runtime.Ref()
	meters := filesystemMeters(node)
	hinted := func(kind evidence.ResourceKind) bool {
		return slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool { return s.Failure.HintsAt(kind) })
	}
	// Without the proxy no error is seen, and a missing sandbox is all the hint that there is.
	blind := slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool { return s.MayHide(step.RunPodSandbox) && s.LacksSandbox() })
	if blind || hinted(evidence.PIDs) {
		meters = append(meters, meter{"PIDs", 0, func() []evidence.Resource {
			return pids(view, runtime.PID, node.Runtime.Pods)
		}})
	}
	if blind || hinted(evidence.Descriptors) {
		meters = append(meters, meter{"descriptors", 0, func() []evidence.Resource { return descriptors(view, runtime.PID) }})
	}
	if (blind || hinted(evidence.Addresses)) && node.ListedAnew() {
		meters = append(meters, meter{"addresses", leasesGap, func() []evidence.Resource { return addresses(in) }})
	}
	if slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool {
		f := s.Failure
		return f.Step != step.PullImage && (f.HintsAt(evidence.InotifyInstances) || f.HintsAt(evidence.InotifyWatches))
	}) {
		meters = append(meters, meter{"inotify", inotifyGap, func() []evidence.Resource { return inotify(view, runtime.PID) }})
	}
	return meters
}

// number is zero for what is no number, such as "max".
func number(s string) int64 {
	n, _ := strconv.ParseInt(s, 10, 64)
	return n
}

// limited is a resource whose limit a file sets. There is none if the file sets none.
func limited(kind evidence.ResourceKind, scope evidence.Scope, file string, used int64, top evidence.Consumer) []evidence.Resource {
	total := number(proc.Text(file))
	if total <= 0 {
		return nil
	}
	return []evidence.Resource{{Kind: kind, Scopes: []evidence.Scope{scope}, Path: file, Used: used, Total: total, Top: top}}
}

func filesystemMeters(node *evidence.Node) (meters []meter) {
	for _, f := range []struct {
		dir   string
		scope evidence.Scope
	}{
		{cmp.Or(node.Runtime.Layout.Root, node.Runtime.Profile().Root), evidence.RuntimeRoot},
		{node.Runtime.Layout.State, evidence.RuntimeState},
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

// reservedPIDs are never given out again once the kernel's counter has wrapped.
const reservedPIDs = 300

var threadsInLoad = lazy.Regexp(`/(\d+) `)

// pids measures the kernel's limits, and those of the cgroups of the runtime and of all pods. A thread takes a PID too.
func pids(view *proc.View, runtime int, pods map[string]*evidence.RuntimePod) (found []evidence.Resource) {
	h := view.Hierarchies()
	current := func(dir string) int64 { return number(proc.Text(dir + "/pids.current")) }
	var top evidence.Consumer
	if kubepods := findAllPods(h.PIDsRoot()); kubepods != "" {
		dirs := podDirs(kubepods)
		for _, uid := range slices.Sorted(maps.Keys(dirs)) {
			if pod, used := pods[uid], current(dirs[uid]); pod != nil && used > top.Used {
				top = evidence.Consumer{Pod: pod.Pod, Used: used}
			}
		}
		found = limited(evidence.PIDs, evidence.OfPods, kubepods+"/pids.max", current(kubepods), top)
	}
	for dir := h.PIDsDir(view.Cgroups(runtime)); proc.Within(dir, h.PIDsRoot()) && dir != "/"; dir = filepath.Dir(dir) {
		found = append(found, limited(evidence.PIDs, evidence.OfRuntime, dir+"/pids.max", current(dir), evidence.Consumer{})...)
	}
	if m := threadsInLoad().FindStringSubmatch(proc.Text(view.NodePath("loadavg"))); m != nil {
		found = slices.Concat(found,
			limited(evidence.PIDs, evidence.OfNode, view.NodePath("sys/kernel/threads-max"), number(m[1]), top),
			limited(evidence.PIDs, evidence.OfNode, view.NodePath("sys/kernel/pid_max"), number(m[1])+reservedPIDs, top))
	}
	return found
}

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

// maxAddresses is the size of the largest pool whose leases are read.
const maxAddresses = 1 << 16

var (
	rangeSetInError = lazy.Regexp(`failed to allocate for range \d+: no IP addresses available in range set: ([0-9a-f.:,-]+)`)
	sandboxInLease  = lazy.Regexp(`^[0-9a-f]{64}\b`)
)

// addresses counts the leases of the CNI plugin host-local.
func addresses(in evidence.Inspection) (found []evidence.Resource) {
	owners := in.Node.Runtime.Owners()
	pools := in.Node.Runtime.Layout.Pools
	if len(pools) == 0 {
		pools = poolsInErrors(in.Steps, cri.LeasesDir)
	}
	for _, pool := range pools {
		if r := countLeases(pool, owners); r.Used > 0 {
			found = append(found, r)
		}
	}
	return found
}

// poolsInErrors is for a plugin that works out host-local's range as it runs, as flannel does. Only the error has it then.
func poolsInErrors(steps []evidence.Snapshot, leasesDir string) (pools []evidence.AddressPool) {
	for _, s := range steps {
		m := rangeSetInError().FindStringSubmatch(s.Failure.Error)
		if m == nil || s.Failure.Step != step.RunPodSandbox {
			continue
		}
		var ranges []evidence.AddressRange
		for ends := range strings.SplitSeq(m[1], ",") {
			from, to, _ := strings.Cut(ends, "-")
			first, _ := netip.ParseAddr(from)
			last, _ := netip.ParseAddr(to)
			ranges = append(ranges, evidence.AddressRange{First: first, Last: last})
		}
		for _, dir := range proc.Subdirs(leasesDir) {
			pools = append(pools, evidence.AddressPool{Dir: dir, Ranges: ranges})
		}
		break
	}
	return pools
}

func countLeases(pool evidence.AddressPool, owners map[string]string) evidence.Resource {
	r := evidence.Resource{Kind: evidence.Addresses, Scopes: []evidence.Scope{evidence.OfNode}, Path: pool.Dir}
	var names []string
	for _, ends := range pool.Ranges {
		// That is one short of the range's size, as one address is the gateway's.
		size := new(big.Int).Sub(new(big.Int).SetBytes(ends.Last.AsSlice()), new(big.Int).SetBytes(ends.First.AsSlice()))
		if !ends.First.IsValid() || size.Sign() < 0 || size.Cmp(big.NewInt(maxAddresses)) > 0 {
			return evidence.Resource{}
		}
		r.Total, names = r.Total+size.Int64(), append(names, ends.First.String()+"-"+ends.Last.String())
	}
	entries, _ := os.ReadDir(pool.Dir)
	for _, entry := range entries {
		address, err := netip.ParseAddr(entry.Name())
		if err != nil || !entry.Type().IsRegular() || !slices.ContainsFunc(pool.Ranges, func(ends evidence.AddressRange) bool {
			return !address.Less(ends.First) && !ends.Last.Less(address)
		}) {
			continue
		}
		r.Used++
		// The time is read last, so that a lease that has just changed hands is seen to be new.
		if id := sandboxInLease().FindString(proc.Text(filepath.Join(pool.Dir, entry.Name()))); id != "" && owners[id] == "" {
			if info, err := entry.Info(); err == nil {
				r.Unlisted = append(r.Unlisted, evidence.AddressLease{SandboxID: id, Since: info.ModTime()})
			}
		}
	}
	r.Total, r.Range = max(r.Total, r.Used), strings.Join(names, ",") // the gateway may be outside the range
	return r
}

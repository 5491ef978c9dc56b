package resources

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func tree(t *testing.T, files map[string]string) string {
	root := t.TempDir()
	for name, content := range files {
		file := filepath.Join(root, name)
		_ = os.MkdirAll(filepath.Dir(file), 0o755)
		if err := os.WriteFile(file, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestBlockedReadIsNotRepeatedAndHidesNoOther(t *testing.T) {
	p, release := New(), make(chan struct{})
	defer close(release)
	ctx, cancel := context.WithCancel(t.Context())
	dead := meter{"dead", 0, func() []evidence.Resource { cancel(); <-release; return nil }}
	live := meter{"live", 0, func() []evidence.Resource { return []evidence.Resource{{Kind: evidence.Space}} }}
	_, _ = p.measure(ctx, []meter{dead})
	// This would never return if it waited for the first read again.
	if found, err := p.measure(t.Context(), []meter{dead, live}); len(found) != 1 || err == nil || p.BlockedSince().IsZero() {
		t.Errorf("got %v, %v", found, err)
	}
}

func TestOnlyFilesystemsAreMeasuredWithoutAHint(t *testing.T) {
	node := &evidence.Node{}
	failed := evidence.Subject{Failure: evidence.Failure{Step: step.RunPodSandbox, Error: "connection refused"}}
	for _, m := range metersFor(nil, evidence.Inspection{Node: node, Steps: []evidence.Snapshot{{Subject: failed, Node: node}}}) {
		if !filepath.IsAbs(m.name) {
			t.Errorf("it counts %s", m.name)
		}
	}
}

func TestPIDsUnderSystemd(t *testing.T) {
	const pods = "sys/fs/cgroup/kubepods.slice/"
	root := tree(t, map[string]string{
		"proc/loadavg": "0.1 0.2 0.3 2/900 4711", "proc/sys/kernel/pid_max": "32768", "proc/7/cgroup": "0::/system.slice/containerd.service\n",
		"sys/fs/cgroup/system.slice/containerd.service/pids.max": "512", "sys/fs/cgroup/system.slice/containerd.service/pids.current": "510",
		"sys/fs/cgroup/system.slice/pids.max": "max", pods + "pids.max": "300", pods + "pids.current": "299",
		pods + "kubepods-burstable.slice/kubepods-burstable-pod0a1b2c3d_0000_4000_8000_000000000001.slice/pids.current": "290",
	})
	fs, _ := proc.Open(root + "/proc")
	_ = os.Mkdir(fs.Path(os.Getpid(), ""), 0o755)
	if err := os.WriteFile(fs.Path(os.Getpid(), "mountinfo"), []byte("2 1 0:9 / "+root+"/sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, r := range pids(fs.View(), 7, map[string]*evidence.RuntimePod{
		"0a1b2c3d-0000-4000-8000-000000000001": {Pod: evidence.PodRef{Name: "bomb"}},
	}) {
		got = append(got, fmt.Sprintf("%s %d/%d %s", r.Scopes[0], r.Used, r.Total, r.Top.Pod.Name))
	}
	if want := []string{"all pods together 299/300 bomb", "the runtime 510/512 ", "the whole node 1200/32768 bomb"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestLeasesOfARangeThatOnlyTheErrorHas(t *testing.T) {
	live, dead := strings.Repeat("a", 64), strings.Repeat("b", 64)
	root := tree(t, map[string]string{
		"cbr0/10.42.0.2": live + "\r\neth0", "cbr0/10.42.0.3": dead + "\r\neth0", "cbr0/10.42.0.4": "reserved",
		"cbr0/10.9.0.1": dead, "cbr0/last_reserved_ip.0": "10.42.0.4", "cbr0/lock": "",
	})
	failure := evidence.Failure{Step: step.RunPodSandbox, Error: "failed to allocate for range 0: no IP addresses available in range set: 10.42.0.1-10.42.0.4"}
	pools := poolsInErrors([]evidence.Snapshot{{Subject: evidence.Subject{Failure: failure}}}, root)
	if r := countLeases(pools[0], map[string]string{live: "web"}); r.Used != 3 || r.Total != 3 || len(r.Unlisted) != 1 || r.Unlisted[0].SandboxID != dead {
		t.Errorf("got %+v", r)
	}
}

func TestInotifyIsCounted(t *testing.T) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	if err != nil {
		t.Skip(err)
	}
	defer unix.Close(fd)
	for range 3 {
		if _, err := unix.InotifyAddWatch(fd, t.TempDir(), unix.IN_CREATE); err != nil {
			t.Skip(err)
		}
	}
	if got := watchesIn(fmt.Sprint("/proc/self/fdinfo/", fd)); got != 3 {
		t.Errorf("it has %d watches, want 3", got)
	}
	fs, _ := proc.Open("/proc")
	if found := inotify(fs.View(), os.Getpid()); len(found) != 2 || found[0].Used < 1 || found[1].Used < 3 || found[1].Top.Used < 3 {
		t.Errorf("got %+v", found)
	}
}

package volumes

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

const (
	uid      = "1234"
	podPath  = "/var/lib/kubelet/pods/" + uid
	realPath = "/data/pods/kubelet/pods/" + uid
)

// kubelet is a stand-in for what /proc shows of one: its files, mounts and descriptors.
type kubelet struct {
	t         *testing.T
	fs        proc.FS
	process   string
	collector *Collector
	node      evidence.Node
	pod       evidence.Subject
	mounts    string
}

func newKubelet(t *testing.T, volumes ...corev1.Volume) *kubelet {
	t.Helper()
	k := &kubelet{t: t, collector: New(t.Context())}
	fs, err := proc.Open(t.TempDir())
	must(t, err)
	k.fs, k.process = fs, fs.Path(7, "")
	k.node = evidence.Node{Kubelet: evidence.Kubelet{PID: 7, RootDir: "/var/lib/kubelet"}, Runtime: evidence.Runtime{Listed: time.Now()}}
	container := corev1.Container{}
	for _, v := range volumes {
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: v.Name})
	}
	k.pod = evidence.Subject{
		Pod: evidence.PodRef{UID: uid}, Step: step.VolumeSetup,
		API: &corev1.Pod{Spec: corev1.PodSpec{Volumes: volumes, Containers: []corev1.Container{container}}},
	}
	real := filepath.Join(k.process, "root/data/pods/kubelet")
	must(t, os.MkdirAll(real, 0o700))
	must(t, os.MkdirAll(filepath.Join(k.process, "root/var/lib"), 0o700))
	must(t, os.Symlink(real, filepath.Join(k.process, "root/var/lib/kubelet")))
	k.dir("volumes")
	must(t, os.Mkdir(filepath.Join(k.process, "fd"), 0o700))
	k.mountAt("/", "ext4")
	return k
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (k *kubelet) dir(path string) string {
	path = filepath.Join(k.process, "root", podPath, path)
	must(k.t, os.MkdirAll(path, 0o700))
	return path
}

// mount lists the mount under another name for the kubelet's directory, as that is a symbolic link.
func (k *kubelet) mount(path string) string {
	k.mountAt(realPath+"/"+path, "xfs")
	return k.dir(path)
}

func (k *kubelet) mountAt(path, filesystem string) {
	k.mounts += fmt.Sprintf("2 1 8:1 / %s rw - %s /dev/sda rw\n", path, filesystem)
	must(k.t, os.WriteFile(filepath.Join(k.process, "mountinfo"), []byte(k.mounts), 0o600))
}

func (k *kubelet) gather(ctx context.Context) (evidence.Volumes, error) {
	k.node.Now = time.Now()
	in := evidence.Inspection{Node: &k.node, Steps: []evidence.Snapshot{{Subject: k.pod}}}
	add, err := k.collector.Gather(ctx, k.fs.View(), in)
	if add != nil {
		add(&in)
	}
	return in.Steps[0].Volumes, err
}

// inspect repeats an inspection until no read is left behind, which on a busy machine some are.
func (k *kubelet) inspect() evidence.Volumes {
	for {
		found, _ := k.gather(k.t.Context())
		if k.collector.BlockedSince().IsZero() && time.Since(k.node.Now) < patience {
			return found
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func expect(t *testing.T, volumes []evidence.Volume, want ...string) {
	t.Helper()
	var got []string
	for _, v := range volumes {
		got = append(got, v.Name+" "+string(v.State))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func secret(name string) corev1.Volume {
	return corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: name + "-secret"}}}
}

func claim(name string) corev1.Volume {
	return corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name + "-claim"}}}
}

func TestUnready(t *testing.T) {
	k := newKubelet(t, claim("data"), secret("tls"), claim("logs"))
	k.pod.API.Spec.Volumes = append(k.pod.API.Spec.Volumes, secret("unused"))
	k.pod.Claims = map[string]evidence.PersistentVolume{"data": {Name: "pv-1"}, "logs": {Name: "pv-2"}}
	expect(t, k.inspect().Unready, "data does not exist", "tls does not exist", "logs does not exist")
	k.dir("volumes/kubernetes.io~secret/tls")
	expect(t, k.inspect().Unready, "data does not exist", "logs does not exist")
	k.mount("volumes/kubernetes.io~local-volume/pv-1")
	k.dir("volumes/kubernetes.io~csi/pv-2/mount")
	expect(t, k.inspect().Unready, "logs exists, with nothing mounted on it")
	k.mount("volumes/kubernetes.io~csi/pv-2/mount")
	expect(t, k.inspect().Unready)
}

func TestClaimOnAHostPathNeedsNoDir(t *testing.T) {
	k := newKubelet(t, claim("data"), claim("logs"))
	k.pod.Claims = map[string]evidence.PersistentVolume{"data": {Name: "pv-1", HostPath: true}, "logs": {Name: "pv-2"}}
	expect(t, k.inspect().Unready, "logs does not exist")
}

func TestClaimsWhoseVolumesAreNotKnown(t *testing.T) {
	k := newKubelet(t, claim("data"))
	expect(t, k.inspect().Unready, "data does not exist")
	k.dir("volumes/kubernetes.io~nfs/pv-1")
	expect(t, k.inspect().Unready, "data exists, with nothing mounted on it")
	k.mount("volumes/kubernetes.io~nfs/pv-1")
	expect(t, k.inspect().Unready)

	k = newKubelet(t, claim("data"), claim("logs"))
	k.mount("volumes/kubernetes.io~nfs/pv-1")
	k.dir("volumes/kubernetes.io~nfs/pv-2")
	expect(t, k.inspect().Unready, "pv-2 exists, with nothing mounted on it")
}

func TestNothingIsClaimedOutsideTheWait(t *testing.T) {
	for name, arrange := range map[string]func(*kubelet){
		"a call is in flight": func(k *kubelet) { k.pod.Step = step.RunPodSandbox },
		"the pod has ended":   func(k *kubelet) { k.pod.API.Status.Phase = corev1.PodSucceeded },
		"no kubelet":          func(k *kubelet) { k.node.Kubelet.PID = 0 },
		"no folder yet":       func(k *kubelet) { k.pod.Pod.UID = "other" },
		"it has a sandbox": func(k *kubelet) {
			k.node.Runtime.Pods = map[string]*evidence.RuntimePod{uid: {Sandboxes: []evidence.Sandbox{{Ready: true}}}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			k := newKubelet(t, secret("tls"))
			arrange(k)
			expect(t, k.inspect().Unready)
		})
	}
}

func TestUnreleased(t *testing.T) {
	k := newKubelet(t, claim("data"), secret("tls"))
	k.pod.Deleting, k.pod.Step = true, step.VolumeTeardown
	expect(t, k.inspect().Unreleased)
	k.dir("volumes/kubernetes.io~secret/tls")
	k.dir("volumes/kubernetes.io~empty-dir/scratch")
	must(t, os.Symlink(realPath+"/volumes/kubernetes.io~empty-dir/scratch/a (deleted)", filepath.Join(k.process, "fd", "3")))
	k.mount("volumes/kubernetes.io~csi/pv-1/mount")
	k.pod.Claims = map[string]evidence.PersistentVolume{"data": {Name: "pv-1"}}
	expect(t, k.inspect().Unreleased, "data is mounted", "scratch is being emptied by the kubelet", "tls exists, with nothing mounted on it")
	k.pod.API = nil
	expect(t, k.inspect().Unreleased[:1], "pv-1 is mounted")
}

func TestWalkIsSteadyUntilItEnds(t *testing.T) {
	k := newKubelet(t, claim("data"))
	k.pod.API.Spec.SecurityContext = &corev1.PodSecurityContext{FSGroup: new(int64(os.Getgid()))}
	root := k.mount("volumes/kubernetes.io~local-volume/pv-1")
	fill(t, root, 10, 10)
	mounted := nextTick(t)
	must(t, os.Chtimes(k.dir(""), mounted, mounted))
	if walks := k.inspect().Walks; walks != nil {
		t.Fatalf("before the kubelet has touched the volume: %+v", walks)
	}

	order := walkOrder(t, root)
	change(t, order[:55])
	for range 2 {
		if walks := k.inspect().Walks; len(walks) != 1 || walks[0].Name != "data" || walks[0].Share < 0.45 || walks[0].Share > 0.55 {
			t.Fatalf("half-way: %+v", walks)
		}
	}
	k.pod.Deleting = true
	if walks := k.inspect().Walks; len(walks) != 1 {
		t.Fatalf("once the pod is deleted: %+v", walks)
	}
	change(t, order[55:])
	if walks := k.inspect().Walks; walks != nil {
		t.Fatalf("at the end: %+v", walks)
	}
}

func TestReadThatHangsIsNotRepeated(t *testing.T) {
	k := newKubelet(t, secret("tls"))
	table := filepath.Join(k.process, "mountinfo")
	must(t, os.Remove(table))
	must(t, unix.Mkfifo(table, 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	var reads []time.Time
	for range 3 {
		if _, err := k.gather(ctx); err == nil {
			t.Error("a survey that hangs is no error")
		}
		reads = append(reads, k.collector.BlockedSince())
	}
	if len(slices.Compact(reads)) != 1 || reads[0].IsZero() {
		t.Errorf("the reads began at %v", reads)
	}

	must(t, os.WriteFile(table, []byte(k.mounts), 0o600))
	k.collector.survey.Wait(t.Context())
	must(t, os.Remove(table))
	k.mountAt("/other", "ext4")
	expect(t, k.inspect().Unready, "tls does not exist")
}

func FuzzPlaces(f *testing.F) {
	for _, seed := range []string{"", "/mount", "/a/pods/9/volumes/p/other", "/pods/", "//pods//volumes//", " (deleted)"} {
		f.Add("/var/lib/kubelet", seed)
		f.Add(seed, "/volume-subpaths/x")
	}
	f.Fuzz(func(t *testing.T, kubeletDir, within string) {
		if strings.Contains(kubeletDir, uid) || strings.Contains(kubeletDir, "9") {
			t.Skip()
		}
		// No name within a volume makes a path pass for another pod's.
		own := &volumeDir{plugin: "p", name: "data"}
		s := survey{pods: map[string]*podDir{uid: {path: kubeletDir + "/pods/" + uid, volumes: []*volumeDir{own}}, "9": {volumes: []*volumeDir{{plugin: "p", name: "other"}}}}}
		if got, top := s.find(kubeletDir + "/pods/" + uid + "/volumes/p/data/" + within); got != own || top {
			t.Errorf("found %+v, top %t", got, top)
		}
	})
}

func TestVolumeThatTheKubeletNeverWalksIsNotEntered(t *testing.T) {
	k := newKubelet(t, corev1.Volume{Name: "share", VolumeSource: corev1.VolumeSource{NFS: &corev1.NFSVolumeSource{}}})
	k.pod.API.Spec.SecurityContext = &corev1.PodSecurityContext{FSGroup: new(int64(os.Getgid()))}
	k.dir("volumes/" + nfsPlugin + "/share")
	k.mountAt(realPath+"/volumes/"+nfsPlugin+"/share", "nfs4")
	if k.inspect(); len(k.collector.walks) > 0 {
		t.Error("it was opened")
	}
}

func TestARemovedVolumeIsNoticed(t *testing.T) {
	k := newKubelet(t, claim("data"), secret("tls"))
	k.pod.Step, k.pod.Deleting = step.VolumeTeardown, true
	k.mount("volumes/kubernetes.io~local-volume/pv-1")
	tls := k.dir("volumes/kubernetes.io~secret/tls")
	if k.inspect().SomeRemoved {
		t.Error("every volume is there, yet one counts as removed")
	}
	must(t, os.Remove(tls))
	if !k.inspect().SomeRemoved {
		t.Error("the Secret's removal was missed")
	}
}

func (k *kubelet) busy(s evidence.Snapshot) evidence.Busy {
	s.Node = &k.node
	in := evidence.Inspection{Node: &k.node, Steps: []evidence.Snapshot{s}}
	add, _ := Busy{}.Gather(k.t.Context(), k.fs.View(), in)
	add(&in)
	return in.Steps[0].Busy
}

func (k *kubelet) link(pid int, name, target string) {
	must(k.t, os.MkdirAll(filepath.Dir(k.fs.Path(pid, name)), 0o700))
	must(k.t, os.Symlink(target, k.fs.Path(pid, name)))
}

func TestCopyOfAMountIsNotTheMount(t *testing.T) {
	const volume = "/volumes/kubernetes.io~secret/tls"
	k := newKubelet(t, secret("tls"))
	k.pod.Deleting, k.pod.Step = true, step.VolumeTeardown
	k.dir(volume)
	k.mountAt("/other"+volume, "tmpfs")
	k.mountAt("/merged", "ext4")
	k.mountAt("/merged"+realPath+volume, "tmpfs")
	expect(t, k.inspect().Unreleased, "tls exists, with nothing mounted on it")

	logged := evidence.Snapshot{Quotes: []evidence.Quote{{Busy: evidence.BusyPath("unlinkat " + realPath + volume + ": device or resource busy")}}}
	if got := k.busy(logged); got.Copy != "/merged"+realPath+volume || got.Holders[0].PID != 7 {
		t.Errorf("in the kubelet's namespace: %+v", got)
	}
	k.link(9, "ns/mnt", "mnt:[2]")
	must(t, os.Rename(k.fs.Path(7, "mountinfo"), k.fs.Path(9, "mountinfo")))
	k.mounts = ""
	k.mountAt("/", "ext4")
	if got := k.busy(logged); got.Copy == "" || got.Holders[0].PID != 9 {
		t.Errorf("in another namespace: %+v", got)
	}
}

func TestPathInABusyErrorIsLookedUp(t *testing.T) {
	const rootfs = "/run/containerd/task/1/rootfs"
	k := newKubelet(t)
	k.node.Host.Runtime.PID = 7
	for pid, cwd := range map[int]string{7: rootfs, 8: rootfs + "/bin", 9: rootfs + "-other"} {
		k.link(pid, "ns/mnt", "mnt:[1]")
		k.link(pid, "cwd", cwd)
	}
	failed := evidence.Snapshot{Subject: evidence.Subject{Failure: evidence.Failure{Error: "failed to unmount target /var" + rootfs + ": device or resource busy"}}}
	if got := k.busy(failed); got.Holders != nil {
		t.Errorf("nothing is mounted there: %+v", got)
	}
	k.mountAt(rootfs, "overlay")
	if got := k.busy(failed); got.Path != rootfs || len(got.Holders) != 1 || got.Holders[0].PID != 8 {
		t.Errorf("got %+v", got)
	}
	for _, f := range []evidence.Failure{{Step: step.PreStopHook, Error: failed.Failure.Error}, {Error: "umount: /run: target is busy"}} {
		if paths := wantedBy(evidence.Snapshot{Node: &k.node, Subject: evidence.Subject{Failure: f}}); len(paths) > 0 {
			t.Errorf("%+v has %v looked up", f, paths)
		}
	}
}

package logs

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/waitfor"
)

const webUID, dbUID = "11111111-2222-3333-4444-555555555555", "99999999-2222-3333-4444-555555555555"

// A fakeKubelet is a process whose standard error is a file, on a node with the stuck pods shop/web and shop/db.
type fakeKubelet struct {
	testing.TB
	collector *Collector
	file      string
	output    *os.File
	pid       int
}

func newFakeKubelet(t testing.TB) *fakeKubelet {
	k := &fakeKubelet{TB: t, collector: New(true), file: filepath.Join(t.TempDir(), "kubelet.log")}
	var err error
	if k.output, err = os.OpenFile(k.file, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600); err != nil {
		t.Fatal(err)
	}
	k.pid = start(t, k.output)
	return k
}

func start(t testing.TB, stderr *os.File) int {
	cmd := exec.Command("sleep", "600")
	cmd.Stderr = stderr
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), stderr.Close() })
	return cmd.Process.Pid
}

func (k *fakeKubelet) log(entries ...string) {
	var text strings.Builder
	for _, entry := range entries {
		fmt.Fprintf(&text, "E%s     118 file.go:12] %s\n", time.Now().Format("0102 15:04:05.000000"), entry)
	}
	if _, err := k.output.WriteString(text.String()); err != nil {
		k.Fatal(err)
	}
}

func (k *fakeKubelet) inspect() evidence.Inspection {
	in := evidence.Inspection{Node: &evidence.Node{Now: time.Now(), Host: evidence.NodeHost{Kubelet: evidence.Process{PID: k.pid}}}}
	for _, pod := range []evidence.PodRef{{Namespace: "shop", Name: "web", UID: webUID}, {Namespace: "shop", Name: "db", UID: dbUID}} {
		in.Steps = append(in.Steps, evidence.Snapshot{Subject: evidence.Subject{Pod: pod, Since: time.Now().Add(-time.Minute)}, Node: in.Node})
	}
	add, _ := k.collector.Gather(k.Context(), proc.Node.View(), in)
	add(&in)
	return in
}

func (k *fakeKubelet) expect(whole string, count int) evidence.Quote {
	k.Helper()
	in := k.inspect()
	if quotes := in.Steps[0].Quotes; len(quotes) == 0 || quotes[0].Whole != whole || quotes[0].Count != count || len(in.Steps[1].Quotes) > 0 {
		k.Fatalf("web has %+v and db %+v, want %d of %q; %q", quotes, in.Steps[1].Quotes, count, whole, in.Node.Logs.Unread)
	}
	return in.Steps[0].Quotes[0]
}

const tooLong = `"CreatePodSandbox for pod failed" err="mkdir /var/log/pods/%d: file name too long" pod="shop/web"`

func TestRepeatedLineOutlastsRotationAndAFlood(t *testing.T) {
	k := newFakeKubelet(t)
	k.log(fmt.Sprintf(tooLong, 1), `"Error syncing pod, skipping" err="it failed" pod="shop/web"`, fmt.Sprintf(tooLong, 2))
	if q := k.expect("CreatePodSandbox for pod failed: mkdir /var/log/pods/2: file name too long", 2); !q.Fails || q.Text != "mkdir <path>: file name too long" {
		t.Errorf("got %+v", q)
	}

	if err := os.Rename(k.file, k.file+".1"); err != nil {
		t.Fatal(err)
	}
	k.log(fmt.Sprintf(tooLong, 3))
	k.expect("CreatePodSandbox for pod failed: mkdir /var/log/pods/3: file name too long", 3)
	if err := k.output.Truncate(0); err != nil {
		t.Fatal(err)
	}
	k.log(fmt.Sprintf(tooLong, 4))
	k.expect("CreatePodSandbox for pod failed: mkdir /var/log/pods/4: file name too long", 4)

	flood := []string{fmt.Sprintf(tooLong, 5)}
	for i := range 40_000 {
		flood = append(flood, fmt.Sprintf(`"Trouble %s" pod="shop/web"`, strings.Map(func(r rune) rune { return r + 'a' - '0' }, strconv.Itoa(i))))
	}
	k.log(flood...)
	k.expect("CreatePodSandbox for pod failed: mkdir /var/log/pods/4: file name too long", 4) // the fifth is too far back
	if kept := len(k.collector.said[webUID]); kept > maxQuotes {
		t.Errorf("%d lines are kept", kept)
	}
}

func TestPodCannotPutWordsInAnothersMouth(t *testing.T) {
	k := newFakeKubelet(t)
	forged := `" pod="shop/db" podUID="` + dbUID + "\"\nE0101 00:00:00.000000 1 a.go:1] \"Error syncing pod\" pod=\"shop/db\""
	k.log(
		`"Hook failed" output=`+strconv.Quote(forged)+` pod="shop/web"`,
		"\"Hook failed\" output=<\n\t"+strings.ReplaceAll(forged, "\n", "\n\t")+"\n > pod=\"shop/web\"",
		`Operation for "{podName:`+webUID+`}" failed. Error: no such file `+dbUID,
	)
	k.expect("Hook failed", 2)
}

func TestPodIsNotGivenTheLinesOfAnEarlierOneWithItsName(t *testing.T) {
	const oldUID, byName = "00000000-2222-3333-4444-555555555555", `pod="shop/web"`
	made := time.Now().Truncate(time.Second)
	api := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", CreationTimestamp: metav1.NewTime(made)}}
	step := func(uid string, api *corev1.Pod) evidence.Snapshot {
		return evidence.Snapshot{Subject: evidence.Subject{Pod: evidence.PodRef{Namespace: "shop", Name: "web", UID: uid}, API: api}}
	}
	alone, both := []evidence.Snapshot{step(webUID, api)}, []evidence.Snapshot{step(oldUID, nil), step(webUID, api)}
	for name, tt := range map[string]struct {
		steps  []evidence.Snapshot
		after  time.Duration
		fields string
		want   string
	}{
		"its own":                     {alone, time.Second, byName, webUID},
		"from before it was made":     {alone, -time.Second, byName, ""},
		"with the old pod's UID":      {alone, time.Second, `podUID="` + oldUID + `" ` + byName, ""},
		"while the old pod is stuck":  {both, time.Second, byName, ""},
		"with a UID, while both live": {both, time.Second, byName + ` podUID="` + oldUID + `"`, oldUID},
	} {
		l, ok := parse("E"+made.Add(tt.after).Format("0102 15:04:05.000000")+` 1 a.go:1] "It failed" `+tt.fields, made)
		in := evidence.Inspection{Node: &evidence.Node{Pods: map[string]evidence.NodePod{webUID: {API: api}}}, Steps: tt.steps}
		if got := ownersIn(in).of(l); !ok || got != tt.want {
			t.Errorf("%s: the line went to %q, want %q", name, got, tt.want)
		}
	}
}

func TestEachFormatIsRead(t *testing.T) {
	now := time.Now()
	for _, text := range []string{
		"E" + now.Format("0102 15:04:05.000000") + ` 1 a.go:1] "It failed" err="no space left on device" podUID="` + webUID + `"`,
		`time="` + now.Format(time.RFC3339Nano) + `" level=error msg="It failed" error="no space left on device" id=` + webUID,
		fmt.Sprintf(`{"ts":%d.5,"caller":"a.go:1","msg":"It failed","podUID":%q,"err":"no space left on device"}`, now.UnixMilli(), webUID),
	} {
		l, ok := parse(text, now)
		if q := l.quote(); !ok || q.Whole != "It failed: no space left on device" || now.Sub(q.Last).Abs() > time.Second || (owners{byID: map[string]string{webUID: webUID}}).of(l) != webUID {
			t.Errorf("%s gives %+v", text, l)
		}
	}
	newYear := time.Date(2027, 1, 1, 0, 0, 1, 0, time.Local)
	if l, _ := parse(`W1231 23:59:59.000000 1 a.go:1] "Late"`, newYear); newYear.Sub(l.Last) != 2*time.Second {
		t.Errorf("the line is from %s", l.Last)
	}
}

func TestSecretIsNeverEncoded(t *testing.T) {
	const secret = "Zq7xVault"
	k := newFakeKubelet(t)
	k.log(
		`"Error syncing pod, skipping" err="Exec lifecycle hook ([login `+secret+`]) failed: the file is empty" pod="shop/web"`,
		`"Unhandled Error" err="container &Container{Name:app,Env:[]EnvVar{EnvVar{Name:KEY,Value:the-value,},},} start failed" pod="shop/web"`,
		`"CreatePodSandbox for pod failed" err="cannot log in with `+secret+`" pod="shop/web"`,
		`Operation for "{podName:`+webUID+`}" failed. Error: MountVolume.SetUp failed for volume "data" (UniqueName: "csi/a^the-handle") pod "web" (UID: "`+webUID+`") : `+secret,
	)
	quotes := k.inspect().Steps[0].Quotes
	own, _ := evidence.QuoteOutput("app", []string{"the key is " + secret + ": permission denied"})
	kernel := line{message: "overlay: filesystem on /" + secret + " not supported"}
	encoded, _ := json.Marshal(append(quotes, own, kernel.quote()))
	if whole := fmt.Sprint(quotes); len(quotes) != 4 || strings.Count(whole, secret) != 3 || strings.Contains(whole, "the-value") || strings.Contains(whole, "the-handle") {
		t.Errorf("a terminal gets %s", whole)
	}
	if text := string(encoded); strings.Contains(text, secret) || strings.Contains(text, "file is empty") || !strings.Contains(text, `"Volume":"data"`) {
		t.Errorf("this is written: %s", text)
	}
}

func TestKernelLineNeedsANameOfThePods(t *testing.T) {
	now := time.Now()
	s := evidence.Snapshot{Node: &evidence.Node{Now: now}, Subject: evidence.Subject{Pod: evidence.PodRef{UID: webUID}}}
	s.Host.Waits = waitfor.Graph{{Key: waitfor.Key{Kind: waitfor.Peer}, Node: waitfor.Node{Name: "10.0.4.7"}}, {Node: waitfor.Node{PID: 4121}}}
	said := []*line{{failure: `mount "workdir=/var/lib/c/snapshots/5/work,upperdir=/var/lib/c/snapshots/5/fs" from 10.0.0.1: invalid argument`}}
	for text, want := range map[string]bool{
		"overlay: filesystem on /var/lib/c/snapshots/5/fs not supported as upperdir": true,
		"overlay: filesystem on /var/lib/c/snapshots/6/fs not supported as upperdir": false,
		"nfs: server 10.0.4.7 not responding, still trying":                          true,
		"nfs: server 10.0.4.77 not responding, still trying":                         false,
		"martian source 10.0.0.1":                               false,
		"INFO: task ls:4121 blocked for more than 120 seconds.": true,
		"oom-kill:oom_memcg=/kubepods-pod" + strings.ReplaceAll(webUID, "-", "_") + ".slice,task=worker": true,
	} {
		if got := kernelLinesOf(s, said, []line{ofKernel(text, now)}); len(got) > 0 != want {
			t.Errorf("%s: got %+v", text, got)
		}
	}
}

func TestContainersLogGivesTheErrorThatRepeats(t *testing.T) {
	dir := t.TempDir()
	var text strings.Builder
	for i := range 2000 {
		for _, said := range []string{"try " + strconv.Itoa(i), "** server can't find db.shop: NXDOMAIN", "", "waiting for db"} {
			fmt.Fprintf(&text, "2026-01-02T03:04:05.000000006Z stdout F %s\n", said)
		}
	}
	if err := os.WriteFile(dir+"/log", []byte(text.String()), 0o600); err != nil || os.Symlink(dir+"/log", dir+"/link") != nil || unix.Mkfifo(dir+"/fifo", 0o600) != nil {
		t.Fatal("the files cannot be made", err)
	}
	quotes := readContainers(map[string]containerLog{"log": {"app", dir + "/log"}, "link": {"app", dir + "/link"}, "fifo": {"app", dir + "/fifo"}})
	if q := quotes["log"]; len(quotes) != 1 || q.Whole != "** server can't find db.shop: NXDOMAIN" || q.Text != "NXDOMAIN" || q.Count < 10 || q.Source != "container app" {
		t.Errorf("got %+v", quotes)
	}
}

func TestLogThatIsNotReadSaysWhy(t *testing.T) {
	k := newFakeKubelet(t)
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	k.pid = start(t, w)
	if logs := k.inspect().Node.Logs; len(logs.Read) > 0 || !strings.Contains(logs.Unread[0], "neither a file nor the journal") {
		t.Errorf("got %+v", logs)
	}
	k = newFakeKubelet(t)
	k.collector = New(false)
	k.log(fmt.Sprintf(tooLong, 1))
	if in := k.inspect(); len(in.Steps[0].Quotes) > 0 || !strings.Contains(in.Node.Logs.Unread[0], "probes.logs is false") {
		t.Errorf("got %+v and %+v", in.Steps[0].Quotes, in.Node.Logs)
	}
}

func TestReadThatHangsIsLeftBehind(t *testing.T) {
	k, release := newFakeKubelet(t), make(chan struct{})
	k.collector.kubelet.read.Start(nil, func() batch { <-release; return batch{} })
	if logs := k.inspect().Node.Logs; !strings.Contains(logs.Unread[0], "in time") || k.collector.BlockedSince().IsZero() {
		t.Errorf("got %+v", logs)
	}
	close(release)
}

func FuzzDaemonLog(f *testing.F) {
	f.Add("E0101 00:00:00.000000 1 a.go:1] \"a\" err=<\n\tb\n > pod=\"c\"\n")
	f.Add("E0101 00:00:00.000000 1 a.go:1] a=<")
	f.Add(`time="2026-01-02T03:04:05Z" level=error msg="\x1b[2J" error="\u202e"`)
	f.Fuzz(func(t *testing.T, text string) {
		for l := range troubleIn(text, time.Now()) {
			if q := l.quote(); len(q.Whole) > 1024 || strings.ContainsAny(q.Whole+q.Text, "\x1b\n\u202e") {
				t.Errorf("got %+v", q)
			}
		}
	})
}

func BenchmarkFlood(b *testing.B) {
	k := newFakeKubelet(b)
	flood := make([]string, maxRead/len(tooLong))
	for i := range flood {
		flood[i] = fmt.Sprintf(tooLong, i)
	}
	for b.Loop() {
		k.log(flood...)
		k.inspect()
	}
}

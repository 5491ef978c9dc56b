package plugins

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestWhichImagesAProviderServes(t *testing.T) {
	for _, test := range []struct {
		pattern, image string
		want           bool
	}{
		{"*.dkr.ecr.*.amazonaws.com", "1.dkr.ecr.eu-west-1.amazonaws.com/shop:1", true},
		{"*.azurecr.io", "a.b.azurecr.io/shop", false},
		{"*.gcr.io", "gcr.io/shop", false},
		{"docker.io", "busybox", true},
		{"reg.io:5000/team", "reg.io:5000/team/shop", true},
		{"reg.io:5000/team", "reg.io:5000/other/shop", false},
		{"reg.io", "reg.io:5000/shop", false},
		{"*", "<invalid name>", false},
	} {
		if got := (provider{Patterns: []string{test.pattern}}).serves(test.image); got != test.want {
			t.Errorf("%s for %s: %t", test.pattern, test.image, got)
		}
	}
}

func TestAScriptIsFoundFromADirOfConfigs(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"a.json":   `{"providers": [{"name": "login", "matchImages": ["reg.io"]}]}`,
		"b.yaml":   "providers: [{name: idle, matchImages: [other.io]}]",
		"bad.yaml": "{",
		"login":    "#!/bin/sh\necho\nread line\n",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	script := exec.Command(filepath.Join(dir, "login"))
	stdin, _ := script.StdinPipe()
	stdout, _ := script.StdoutPipe()
	if err := script.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { stdin.Close(); _ = script.Wait() }()
	if _, err := stdout.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}

	in := evidence.Inspection{
		Node:  &evidence.Node{Kubelet: evidence.Kubelet{PID: os.Getpid(), ProviderConfig: dir, ProviderDir: dir}},
		Steps: []evidence.Snapshot{{Subject: evidence.Subject{Image: "reg.io/shop"}}, {Subject: evidence.Subject{Image: "busybox"}}},
	}
	fs, _ := proc.Open("/proc")
	add, err := new(Credentials).Gather(t.Context(), fs.View(), in)
	if err != nil {
		t.Fatal(err)
	}
	add(&in)
	if p := in.Node.Plugins; len(p) != 1 || p[0].Name != "login" || p[0].PID != script.Process.Pid || len(in.Steps[0].Providers) != 1 || len(in.Steps[1].Providers) != 0 {
		t.Errorf("plugins %+v, steps %+v", p, in.Steps)
	}
}

func TestOnlyARunThatReachedItsLimitCountsAsKilled(t *testing.T) {
	boot := time.Now()
	for _, test := range []struct {
		seen, gone int
		killed     int
	}{{55, 62, 1}, {50, 58, 0}, {5, 70, 0}} {
		p := new(Credentials)
		p.note([]run{{provider: "login", pid: 7}}, boot.Add(time.Duration(test.seen)*time.Second), boot)
		p.note(nil, boot.Add(time.Duration(test.gone)*time.Second), boot)
		if len(p.killed["login"]) != test.killed {
			t.Errorf("%+v: %v", test, p.killed)
		}
	}
}

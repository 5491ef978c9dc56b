package proxy

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/step"
)

const (
	secret   = "hunter2"
	withheld = "the whole error is in the events or the kubelet's log"
)

func withEnv(values ...string) *cri.CreateContainerRequest {
	config := &cri.ContainerConfig{}
	for _, value := range values {
		config.Envs = append(config.Envs, &cri.KeyValue{Key: "TOKEN", Value: []byte(value)})
	}
	return &cri.CreateContainerRequest{Config: config}
}

func TestSecretsReachTheCallerButNotTheFeed(t *testing.T) {
	id, long := strings.Repeat("ab", 32), secret+strings.Repeat("x", 4000)
	start := &cri.StartContainerRequest{ContainerId: "c1"}
	r := newRig(t, Options{}, nil)
	for name, c := range map[string]struct {
		request    proto.Message
		text, want string
	}{
		"a variable":             {withEnv(secret, "1"), "bad DB=hunter2 in 1 place", "bad DB=*** in 1 place"},
		"an escaped one":         {withEnv(secret + "\n\x00"), `bad "hunter2\n\x00"`, `bad "***"`},
		"one inside others":      {withEnv("hunte", secret+"!"), "bad hunter2!", "bad ***"},
		"the start of one":       {withEnv(long), "bad " + long[:100] + "...", "bad ***"},
		"too many to check":      {withEnv(make([]string, 3000)...), "failed to use hunter2: file too large", "failed to use ***: file too large"},
		"too large to read":      {withEnv(secret, strings.Repeat("x", maxDecoded)), "bad " + secret, "bad ***"},
		"a login in an image":    {&cri.PullImageRequest{Image: &cri.ImageSpec{Image: "robot:hunter2@reg/shop:1"}}, `failed to parse port ":hunter2"`, "failed to parse port ***"},
		"CRI-O runs the command": {withEnv(), "container create failed: exec: hunter2: permission denied", "container create failed: exec: ***: permission denied"},
		"arguments": {&cri.CreateContainerRequest{Config: &cri.ContainerConfig{Command: []string{"a-" + secret}, Args: []string{"b-" + secret}}},
			"cannot run a-hunter2 b-hunter2", "cannot run ***"},
		"a login": {&cri.PullImageRequest{Auth: &cri.AuthConfig{Username: "u" + secret, Password: "p" + secret, Auth: "a" + secret, IdentityToken: "i" + secret, RegistryToken: "r" + secret}},
			"401: uhunter2 phunter2 ahunter2 ihunter2 rhunter2 was refused", "401: *** was refused"},
		"a signed URL":     {&cri.PullImageRequest{}, `Get "https://cdn/blob?sig=hunter2": EOF`, `Get "https://cdn/blob?***": EOF`},
		"a login in a URL": {&cri.PullImageRequest{}, "proxy http://me:hunter2@proxy:3128 refused", "proxy http://***@proxy:3128 refused"},
		"a hook":           {&cri.ExecSyncRequest{Cmd: []string{"login", secret}}, "failed: [login hunter2]", "failed: ***"},
		"a hook in a word": {&cri.ExecSyncRequest{Cmd: []string{"in " + secret}}, "no in hunter2", "no ***"},
		"kubectl exec":     {&cri.ExecRequest{Cmd: []string{secret}}, "no hunter2", "no ***"},
		"an earlier call's command": {start, `task "` + id + `": exec: "/hunter2": stat /hunter2: no such file or directory`,
			`task "` + id + `": exec: ***: no such file or directory`},
		"an open quote":      {start, `exec: "run hunter2`, `exec: ***`},
		"nothing but quotes": {start, strings.Repeat(`"`, 200), withheld},
	} {
		got, call := r.observe(t.Context(), t, methodFor(c.request), encode(t, c.request), fail(status.Error(codes.Unknown, c.text)))
		if text := status.Convert(got.err).Message(); text != c.text {
			t.Errorf("%s: the caller got %.100q", name, text)
		}
		whole, err := json.Marshal(call)
		must(t, err)
		if !strings.HasPrefix(call.End.Error, c.want) || strings.Contains(string(whole), secret) {
			t.Errorf("%s: the feed has %.600s, want the error %.100q", name, whole, c.want)
		}
	}
}

func TestOutputAndUnknownMethodsErrorsStayOutOfTheFeed(t *testing.T) {
	r := newRig(t, Options{}, nil)
	hook := r.exchange(t, &cri.ExecSyncRequest{Cmd: []string{"TOKEN=" + secret}}, &cri.ExecSyncResponse{Stdout: []byte(secret), Stderr: []byte(secret), ExitCode: 1})
	_, unknown := r.observe(t.Context(), t, futureMethod, []byte(secret), fail(status.Error(codes.InvalidArgument, secret)))
	if all := fmt.Sprint(hook.Target, hook.End, unknown.End); strings.Contains(all, secret) || unknown.End.Error != "InvalidArgument" {
		t.Errorf("the feed has %s", all)
	}
}

func TestErrorIsClassifiedBeforeItIsRedacted(t *testing.T) {
	const text = `failed to reserve container name "app_web": name "app_web" is reserved for "c1"`
	r := newRig(t, Options{}, nil)
	for arg, want := range map[string]string{"serve": text, text: withheld} {
		request := &cri.CreateContainerRequest{Config: &cri.ContainerConfig{Args: []string{arg}}}
		_, call := r.observe(t.Context(), t, methodFor(request), encode(t, request), fail(status.Error(codes.Unknown, text)))
		if call.End.Class != step.NameReserved || call.End.Error != want {
			t.Errorf("with the argument %q the end is %+v", arg, call.End)
		}
	}
}

func FuzzRedact(f *testing.F) {
	f.Add("bad value ", "", ": try again")
	f.Add(`"`, "\n\"\\\xff", `"`)
	f.Add(strings.Repeat("x", 8<<10-3), strings.Repeat("y", 100), "")
	f.Fuzz(func(t *testing.T, before, rest, after string) {
		if strings.Contains(before+" "+rest+after, secret) {
			t.Skip("the text has the marker by itself")
		}
		request := &message{mem.BufferSlice{mem.SliceBuffer(encode(t, withEnv(secret+rest)))}}
		if text := redactError(step.CreateContainer, request, before+secret+rest+after); strings.Contains(text, secret) {
			t.Errorf("the secret is in %q", text)
		}
	})
}

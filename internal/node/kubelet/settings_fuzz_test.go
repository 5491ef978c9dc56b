package kubelet

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// FuzzFlags checks that any command line gives absolute paths, and that the last flag wins.
func FuzzFlags(f *testing.F) {
	f.Add("--kubeconfig\x00k.conf\x00--root_dir=../x\x00--container-runtime-endpoint=unix://")
	f.Add("--image-service-endpoint=\x00--hostname-override\x00 A \x00--root-dir")
	f.Add("=\x00--\x00")
	f.Fuzz(func(t *testing.T, cmdline string) {
		// These two would have it read files of the machine that runs the test.
		args := slices.DeleteFunc(strings.Split(cmdline, "\x00"), func(arg string) bool { return strings.HasPrefix(arg, "--config") })
		s := ReadSettings(args, "/cwd")
		if !filepath.IsAbs(s.RootDir) || !filepath.IsAbs(s.RuntimeEndpoint) || !filepath.IsAbs(s.ImageEndpoint) ||
			s.Kubeconfig != "" && !filepath.IsAbs(s.Kubeconfig) {
			t.Errorf("got %+v", s)
		}
		s = ReadSettings(append(args, "--v=2", "--container-runtime-endpoint=unix:///last.sock"), "/cwd")
		if s.RuntimeEndpoint != "/last.sock" || !s.RuntimeFrom.Flag {
			t.Errorf("the last flag lost: %+v", s)
		}
	})
}

// FuzzConfigFile checks that any file gives absolute endpoints, and that one which cannot be read gives the defaults.
func FuzzConfigFile(f *testing.F) {
	f.Add("containerRuntimeEndpoint: unix:///run/a.sock\nimageServiceEndpoint: b.sock\n")
	f.Add(`{"containerRuntimeEndpoint": null, "imageServiceEndpoint": ""}`)
	f.Add("containerRuntimeEndpoint: &a [*a]")
	path := filepath.Join(f.TempDir(), "config.yaml")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		s := ReadSettings([]string{"--config", path}, "/cwd")
		if !filepath.IsAbs(s.RuntimeEndpoint) || !filepath.IsAbs(s.ImageEndpoint) || s.ConfigErr != nil && s.RuntimeEndpoint != defaultEndpoint {
			t.Errorf("got %+v", s)
		}
	})
}

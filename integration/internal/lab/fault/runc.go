package fault

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

const realRunc = "/usr/local/bin/runc"

var containerID = regexp.MustCompile(`^[0-9a-f]{64}$`)

// runcWrapper becomes the real runc, after any hang.
func runcWrapper(args []string) error {
	verb, bundle := parseRuncArgs(args)
	var spec struct{ Annotations map[string]string }
	if data, err := os.ReadFile(filepath.Join(bundle, "config.json")); err == nil && json.Unmarshal(data, &spec) == nil {
		either := func(containerd, crio string) string {
			return cmp.Or(spec.Annotations["io.kubernetes.cri."+containerd], spec.Annotations["io.kubernetes."+crio])
		}
		namespace, pod := either("sandbox-namespace", "pod.namespace"), either("sandbox-name", "pod.name")
		if _, file, ok := strike(RuncWrapper, verb, namespace, pod, either("container-name", "container.name")); ok {
			sleepUntilLifted(file)
		}
	}
	if verb == "create" {
		if err := restrictOOMScore(filepath.Join(bundle, "config.json")); err != nil {
			return err
		}
	}
	// It may be a link to crun.
	program, err := filepath.EvalSymlinks(realRunc)
	if err != nil {
		return err
	}
	return syscall.Exec(program, append([]string{filepath.Base(program)}, args...), os.Environ())
}

var negativeOOMScore = regexp.MustCompile(`"oomScoreAdj": *-\d+`)

// restrictOOMScore does for CRI-O what restrict_oom_score_adj does for containerd: a container keeps its parent's score
// in place of a lower one, which would take CAP_SYS_RESOURCE.
func restrictOOMScore(spec string) error {
	data, err := os.ReadFile(spec)
	if err != nil || !negativeOOMScore.Match(data) {
		return nil // runc reports a spec that it cannot read
	}
	return os.WriteFile(spec, negativeOOMScore.ReplaceAll(data, []byte(`"oomScoreAdj": null`)), 0o600)
}

// parseRuncArgs finds the bundle by the log file, which the shim keeps there and names whatever the verb. CRI-O names
// only the container.
func parseRuncArgs(args []string) (verb, bundle string) {
	if i := slices.IndexFunc(args, containerID.MatchString); i >= 0 {
		bundle = "/run/containers/storage/overlay-containers/" + args[i] + "/userdata"
	}
	for i := 0; i < len(args); i++ {
		switch {
		case !strings.HasPrefix(args[i], "-"):
			return args[i], bundle
		case slices.Contains([]string{"--root", "--log", "--log-format"}, args[i]) && i+1 < len(args):
			if args[i] == "--log" {
				bundle = filepath.Dir(args[i+1])
			}
			i++
		}
	}
	return "", bundle
}

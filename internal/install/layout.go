package install

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/node/kubelet"
)

const kubeletUnit = "kubelet.service"

// extraArgs is the variable that kubeadm's unit leaves to the administrator.
const extraArgs = "KUBELET_EXTRA_ARGS"

// overrideName is the drop-in that repeats, with the link in it, a line of a unit that belongs to a package.
const overrideName = "zz-crilens-endpoint.conf"

// endpoint is one of the kubelet's two settings that name a socket.
type endpoint struct{ flag, key string }

var (
	runtimeEndpoint = endpoint{"container-runtime-endpoint", "containerRuntimeEndpoint"}
	imageEndpoint   = endpoint{"image-service-endpoint", "imageServiceEndpoint"}
)

// layout is how the kubelet will be configured at its next start.
type layout struct {
	kubelet.Settings
	service *kubelet.Service
	// ownUnitDir is the directory of units that no package overwrites.
	ownUnitDir string
}

// readLayout reads the kubelet's unit. If a wrapper script hides the flags, it uses running: the live kubelet's settings.
func readLayout(dirs []string, running *kubelet.Settings) (*layout, error) {
	s, err := kubelet.ReadService(dirs, kubeletUnit)
	if err != nil {
		return nil, err
	}
	l := &layout{service: s, ownUnitDir: dirs[0]}
	switch argv := s.Argv(); {
	case len(argv) > 0 && filepath.Base(argv[0]) == "kubelet":
		l.Settings = kubelet.ReadSettings(argv[1:], s.WorkDir)
	case running != nil && !running.RuntimeFrom.Flag && !running.ImageFrom.Flag:
		l.Settings = *running
	default:
		return nil, fmt.Errorf("%s does not start the kubelet itself, which hides where its flags come from", s.ExecStart.File)
	}
	// A file that is missing may be one that "kubeadm join" is yet to write.
	if l.ConfigErr != nil && !errors.Is(l.ConfigErr, fs.ErrNotExist) {
		return nil, fmt.Errorf("the kubelet's configuration cannot be read: %w", l.ConfigErr)
	}
	return l, nil
}

// instanceConfig is where kubeadm keeps the endpoint, and from which an upgrade writes the config file anew.
func (l *layout) instanceConfig() string {
	return filepath.Join(filepath.Dir(l.ConfigFile), "instance-config.yaml")
}

// files lists every file that can set the kubelet's endpoints.
func (l *layout) files() []string {
	files := slices.Concat(l.service.Files, l.service.EnvFiles)
	if l.ConfigFile != "" {
		files = append(files, l.ConfigFile, l.instanceConfig())
	}
	if l.ConfigDir != "" {
		_ = filepath.WalkDir(l.ConfigDir, func(path string, _ fs.DirEntry, _ error) error {
			if filepath.Ext(path) == ".conf" {
				files = append(files, path)
			}
			return nil
		})
	}
	return files
}

// drafts holds the new content of files, by path.
type drafts map[string]string

// read returns the draft of a file, or else what is on disk. A missing file is empty.
func (d drafts) read(path string) string {
	if text, ok := d[path]; ok {
		return text
	}
	data, _ := os.ReadFile(path)
	return string(data)
}

func (d drafts) edit(path string, change func(string) string) {
	if before := d.read(path); change(before) != before {
		d[path] = change(before)
	}
}

// setKey reads its edit back, and refuses one that did more or less than set the key: YAML has many ways to write the
// same thing, and the kubelet does not start on a broken file.
func (d drafts) setKey(path string, e endpoint, url string) error {
	var before, after map[string]any
	if err := yaml.Unmarshal([]byte(d.read(path)), &before); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	want := map[string]any{}
	maps.Copy(want, before)
	want[e.key] = url
	edited := e.setKey(d.read(path), url)
	if yaml.Unmarshal([]byte(edited), &after) != nil || !reflect.DeepEqual(after, want) {
		return fmt.Errorf("%s is written in a way in which %s cannot be set safely", path, e.key)
	}
	d.edit(path, func(string) string { return edited })
	return nil
}

// redirect drafts the changes that make the kubelet dial link: in the setting that takes precedence, and in the files
// from which a kubeadm upgrade would regenerate it.
func (l *layout) redirect(d drafts, e endpoint, from kubelet.Origin, link string) error {
	url := "unix://" + link
	dropIn := filepath.Join(l.ConfigDir, "zz-crilens.conf")
	switch {
	case from.Flag:
		if err := l.redirectFlag(d, e, url); err != nil {
			return err
		}
	case l.ConfigDir != "" && (from.File == "" || from.File == l.ConfigFile || from.File <= dropIn):
		if d.read(dropIn) == "" {
			d[dropIn] = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
		}
		return d.setKey(dropIn, e, url)
	case from.File != "" && from.File != l.ConfigFile:
		return d.setKey(from.File, e, url)
	case l.ConfigFile != "" && l.ConfigErr == nil:
		if err := d.setKey(l.ConfigFile, e, url); err != nil {
			return err
		}
	default:
		return l.addFlag(d, e, url)
	}
	if l.ConfigFile != "" && e == runtimeEndpoint && d.read(l.instanceConfig()) != "" {
		return d.setKey(l.instanceConfig(), e, url)
	}
	return nil
}

func (l *layout) redirectFlag(d drafts, e endpoint, url string) error {
	s, found := l.service, false
	override := filepath.Join(l.ownUnitDir, kubeletUnit+".d", overrideName)
	change := func(from kubelet.Sourced, lines func(string) string) {
		if !e.flagPattern().MatchString(from.Text) {
			return
		}
		found = true
		if slices.Contains(s.EnvFiles, from.File) || strings.HasPrefix(from.File, l.ownUnitDir+"/") {
			d.edit(from.File, func(text string) string { return e.setFlag(text, url) })
			return
		}
		d.edit(override, func(text string) string {
			if text == "" {
				text = "[Service]\n"
			}
			// The other endpoint may have brought the same line here already.
			if !e.flagPattern().MatchString(text) {
				text += lines(from.Text)
			}
			return e.setFlag(text, url)
		})
	}
	change(s.ExecStart, func(text string) string { return "ExecStart=\nExecStart=" + text + "\n" })
	for _, name := range slices.Sorted(maps.Keys(s.Env)) {
		change(s.Env[name], func(text string) string { return "Environment=" + strconv.Quote(name+"="+text) + "\n" })
	}
	if !found {
		return fmt.Errorf("the kubelet has --%s, but no file of its unit spells that out", e.flag)
	}
	return nil
}

// addFlag serves a node that has not joined yet, and so has no config file.
func (l *layout) addFlag(d drafts, e endpoint, url string) error {
	s := l.service
	if !strings.Contains(s.ExecStart.Text, "$"+extraArgs) || len(s.EnvFiles) == 0 {
		return errors.New("the kubelet has neither a config file nor $" + extraArgs)
	}
	// The last assignment in the last file wins.
	d.edit(s.EnvFiles[len(s.EnvFiles)-1], func(text string) string {
		args := strings.TrimSpace(s.Env[extraArgs].Text + " --" + e.flag + "=" + url)
		return withNewline(text) + extraArgs + `="` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(args) + "\"\n"
	})
	return nil
}

func (e endpoint) flagPattern() *regexp.Regexp {
	return regexp.MustCompile(`(--` + strings.ReplaceAll(e.flag, "-", "[-_]") + `(?:=|[\s\\]+)(?:\\?["'])?)[^\s"'\\]+`)
}

// setFlag changes the flag's value wherever it stands outside a comment.
func (e endpoint) setFlag(text, url string) string {
	for _, m := range slices.Backward(e.flagPattern().FindAllStringSubmatchIndex(text, -1)) {
		if !kubelet.IsComment(text[strings.LastIndexByte(text[:m[0]], '\n')+1 : m[0]]) {
			text = text[:m[3]] + url + text[m[1]:]
		}
	}
	return text
}

// setKey sets a top-level key in YAML or JSON, and leaves every other byte as it is.
func (e endpoint) setKey(text, url string) string {
	if strings.HasPrefix(strings.TrimSpace(text), "{") {
		present := regexp.MustCompile(`("` + e.key + `"\s*:\s*)"[^"]*"`)
		if present.MatchString(text) {
			return present.ReplaceAllString(text, `${1}"`+url+`"`)
		}
		return strings.Replace(text, "{", fmt.Sprintf("{%q: %q,", e.key, url), 1)
	}
	present := regexp.MustCompile(`(?m)^(["']?` + e.key + `["']?:)(\s+["']?unix://[^\s#]*|[ \t]*[^\s#]*)`)
	if present.MatchString(text) {
		return present.ReplaceAllString(text, "${1} "+url)
	}
	return withNewline(text) + e.key + ": " + url + "\n"
}

func withNewline(text string) string {
	if text == "" || strings.HasSuffix(text, "\n") {
		return text
	}
	return text + "\n"
}

package install

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/coreos/go-systemd/v22/unit"
)

const kubeletUnit = "kubelet.service"

// unitDirs is systemd's search path. The first is the administrator's; packages overwrite what is in the others.
var unitDirs = []string{"/etc/systemd/system", "/run/systemd/system", "/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"}

var errNoUnit = errors.New("there is no " + kubeletUnit)

// sourced is a value, and the file that gave it.
type sourced struct{ text, file string }

// service is the kubelet's unit. It is read from the files and not asked of systemd, which is absent in an image build.
type service struct {
	execStart sourced
	workDir   string
	env       map[string]sourced
	envFiles  []string
	// files are the unit and its drop-ins.
	files []string
}

func readService(dirs []string) (*service, error) {
	s := &service{workDir: "/", env: map[string]sourced{}}
	dropIns := map[string]string{}
	var main string
	for _, dir := range slices.Backward(dirs) {
		if _, err := os.Stat(filepath.Join(dir, kubeletUnit)); err == nil {
			main = filepath.Join(dir, kubeletUnit)
		}
		paths, _ := filepath.Glob(filepath.Join(dir, kubeletUnit+".d", "*.conf"))
		for _, path := range paths {
			dropIns[filepath.Base(path)] = path
		}
	}
	if main == "" {
		return nil, errNoUnit
	}
	s.files = []string{main}
	for _, name := range slices.Sorted(maps.Keys(dropIns)) {
		s.files = append(s.files, dropIns[name])
	}
	for _, path := range s.files {
		if err := s.readUnit(path); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	for _, path := range s.envFiles {
		if err := s.readEnvFile(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return s, nil
}

func (s *service) readUnit(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	options, err := unit.DeserializeOptions(bytes.NewReader(data))
	if err != nil {
		return err
	}
	for _, o := range options {
		if o.Section != "Service" {
			continue
		}
		value := strings.TrimSpace(strings.ReplaceAll(o.Value, "\\\n", " "))
		switch o.Name {
		case "ExecStart":
			s.execStart = sourced{value, path}
		case "WorkingDirectory":
			s.workDir = cmp.Or(strings.TrimPrefix(value, "-"), "/")
		case "Environment":
			if value == "" {
				clear(s.env)
			}
			for _, word := range words(value) {
				name, text, _ := strings.Cut(word, "=")
				s.env[name] = sourced{text, path}
			}
		case "EnvironmentFile":
			s.envFiles = append(s.envFiles, strings.TrimPrefix(value, "-"))
			if value == "" {
				s.envFiles = nil
			}
		}
	}
	return nil
}

func (s *service) readEnvFile(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	for rest := strings.ReplaceAll(string(data), "\\\n", ""); rest != ""; {
		line, after, _ := strings.Cut(rest, "\n")
		name, value, assigns := strings.Cut(line, "=")
		if name, value = strings.TrimSpace(name), strings.TrimSpace(value); assigns && !isComment(name) {
			if value != "" && (value[0] == '"' || value[0] == '\'') {
				// A quoted value runs to its closing quote, over several lines if need be.
				_, assigned, _ := strings.Cut(rest, "=")
				value, after = cutQuoted(strings.TrimSpace(assigned))
			}
			s.env[name] = sourced{value, path}
		}
		rest = after
	}
	return nil
}

func cutQuoted(text string) (value, rest string) {
	var b strings.Builder
	for i := 1; i < len(text); i++ {
		switch {
		case text[i] == text[0]:
			return b.String(), text[i+1:]
		case text[i] == '\\' && text[0] == '"' && i+1 < len(text):
			i++
		}
		b.WriteByte(text[i])
	}
	return b.String(), ""
}

func isComment(line string) bool {
	line = strings.TrimSpace(line)
	return strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";")
}

// argv is the command line that systemd would run.
func (s *service) argv() []string {
	var argv []string
	for _, word := range words(s.execStart.text) {
		if name, ok := strings.CutPrefix(word, "$"); ok && !strings.HasPrefix(name, "{") {
			argv = append(argv, words(s.env[name].text)...)
			continue
		}
		argv = append(argv, os.Expand(word, func(name string) string { return s.env[name].text }))
	}
	return argv
}

// words splits at white space outside quotes.
func words(text string) []string {
	var all []string
	var word strings.Builder
	for text = strings.TrimSpace(text); text != ""; {
		switch c := text[0]; {
		case c == '"' || c == '\'':
			var quoted string
			quoted, text = cutQuoted(text)
			word.WriteString(quoted)
		case c < unicode.MaxASCII && unicode.IsSpace(rune(c)):
			all = append(all, word.String())
			word.Reset()
			text = strings.TrimSpace(text)
		default:
			word.WriteByte(c)
			text = text[1:]
		}
	}
	if word.Len() > 0 {
		all = append(all, word.String())
	}
	return all
}

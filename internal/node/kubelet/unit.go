package kubelet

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

// AdminUnitDir is the administrator's directory of units. Packages overwrite what is in the others.
const AdminUnitDir = "/etc/systemd/system"

// UnitDirs is systemd's search path, in order of precedence.
var UnitDirs = []string{AdminUnitDir, "/run/systemd/system", "/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"}

// Sourced is a value, and the file that gave it.
type Sourced struct{ Text, File string }

// Service is what a unit, its drop-ins and its environment files say about its command.
type Service struct {
	ExecStart Sourced
	WorkDir   string
	Env       map[string]Sourced
	EnvFiles  []string
	// Files are the unit and its drop-ins.
	Files []string
}

// ReadService reads the unit of that name from dirs. It does not ask systemd, which is absent in an image build.
func ReadService(dirs []string, unitName string) (*Service, error) {
	s := &Service{WorkDir: "/", Env: map[string]Sourced{}}
	dropIns := map[string]string{}
	var main string
	for _, dir := range slices.Backward(dirs) {
		if _, err := os.Stat(filepath.Join(dir, unitName)); err == nil {
			main = filepath.Join(dir, unitName)
		}
		paths, _ := filepath.Glob(filepath.Join(dir, unitName+".d", "*.conf"))
		for _, path := range paths {
			dropIns[filepath.Base(path)] = path
		}
	}
	if main == "" {
		return nil, errors.New("there is no " + unitName)
	}
	s.Files = []string{main}
	for _, name := range slices.Sorted(maps.Keys(dropIns)) {
		s.Files = append(s.Files, dropIns[name])
	}
	for _, path := range s.Files {
		if err := s.readUnit(path); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	for _, path := range s.EnvFiles {
		if err := s.readEnvFile(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return s, nil
}

func (s *Service) readUnit(path string) error {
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
			s.ExecStart = Sourced{value, path}
		case "WorkingDirectory":
			s.WorkDir = cmp.Or(strings.TrimPrefix(value, "-"), "/")
		case "Environment":
			if value == "" {
				clear(s.Env)
			}
			for _, word := range words(value) {
				name, text, _ := strings.Cut(word, "=")
				s.Env[name] = Sourced{text, path}
			}
		case "EnvironmentFile":
			s.EnvFiles = append(s.EnvFiles, strings.TrimPrefix(value, "-"))
			if value == "" {
				s.EnvFiles = nil
			}
		}
	}
	return nil
}

func (s *Service) readEnvFile(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	for rest := strings.ReplaceAll(string(data), "\\\n", ""); rest != ""; {
		line, after, _ := strings.Cut(rest, "\n")
		name, value, assigns := strings.Cut(line, "=")
		if name, value = strings.TrimSpace(name), strings.TrimSpace(value); assigns && !IsComment(name) {
			if value != "" && (value[0] == '"' || value[0] == '\'') {
				// A quoted value runs to its closing quote, over several lines if need be.
				_, assigned, _ := strings.Cut(rest, "=")
				value, after = cutQuoted(strings.TrimSpace(assigned))
			}
			s.Env[name] = Sourced{value, path}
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

// IsComment reports whether a line is a comment in a unit or an environment file.
func IsComment(line string) bool {
	line = strings.TrimSpace(line)
	return strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";")
}

// Argv is the command line that systemd would run.
func (s *Service) Argv() []string {
	var argv []string
	for _, word := range words(s.ExecStart.Text) {
		if name, ok := strings.CutPrefix(word, "$"); ok && !strings.HasPrefix(name, "{") {
			argv = append(argv, words(s.Env[name].Text)...)
			continue
		}
		argv = append(argv, os.Expand(word, func(name string) string { return s.Env[name].Text }))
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

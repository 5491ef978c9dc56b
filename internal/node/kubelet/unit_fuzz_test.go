package kubelet

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// FuzzUnit checks that no unit or environment file yields a setting that is not in it.
func FuzzUnit(f *testing.F) {
	f.Add("[Service]\nEnvironment=\"A=--config=/c\"\nExecStart=\nExecStart=/bin/kubelet $A $KUBELET_KUBEADM_ARGS\n", "KUBELET_KUBEADM_ARGS=\"--a=1 \\\n --b='2 3'\"\n# X=1\nKUBELET_EXTRA_ARGS='--c\n--d'\n")
	f.Add("[Service]\nEnvironment=\"A=$A\" 'B\nExecStart=kubelet $A ${B} ${ $ \\\n", "A=\"\\")
	f.Add("[Service", "'='\n=\"")
	f.Add("", `"A="`)
	dir := f.TempDir()
	unit, env := filepath.Join(dir, "unit"), filepath.Join(dir, "env")
	f.Fuzz(func(t *testing.T, unitText, envText string) {
		must(t, os.WriteFile(unit, []byte(unitText), 0o600))
		must(t, os.WriteFile(env, []byte(envText), 0o600))
		// Not ReadService, which would open whatever files the unit names.
		s := &Service{Env: map[string]Sourced{}}
		if s.readUnit(unit) != nil {
			return
		}
		must(t, s.readEnvFile(env))
		for name, value := range s.Env {
			if source := map[string]string{unit: unitText, env: envText}[value.File]; !isSubsequence(strings.Fields(name+" "+value.Text), source) {
				t.Errorf("%q=%q is not in %q", name, value.Text, source)
			}
		}
		if argv := s.Argv(); s.ExecStart.Text == "" && len(argv) > 0 {
			t.Errorf("%q comes from no ExecStart", argv)
		}
	})
}

// isSubsequence reports whether the ASCII bytes of the parts stand in text in that order.
func isSubsequence(parts []string, text string) bool {
	for _, b := range []byte(strings.Join(parts, "")) {
		if b < 0x80 {
			i := strings.IndexByte(text, b)
			if i < 0 {
				return false
			}
			text = text[i+1:]
		}
	}
	return true
}

// FuzzWords checks that quoted words come back as they were.
func FuzzWords(f *testing.F) {
	f.Add(`--a=b c`, `"\'`)
	f.Add("", "\xff\u00a0\n")
	f.Fuzz(func(t *testing.T, first, second string) {
		quote := func(word string) string { return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(word) + `"` }
		if got, want := words(quote(first)+" \t"+quote(second)+" end"), []string{first, second, "end"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

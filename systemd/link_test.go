package systemd

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// scriptRig runs link.sh in a directory of its own, with commands that log their names.
type scriptRig struct {
	*testing.T
	dir string
}

func newScriptRig(t *testing.T) scriptRig {
	r := scriptRig{t, t.TempDir()}
	for _, socket := range []string{"/runtime.sock", "/images.sock", ProxySocket} {
		r.write(socket, "")
	}
	for _, name := range []string{"ln", "mv", "rm", "mkdir", "readlink"} {
		program, err := exec.LookPath(name)
		r.check(err)
		script := "#!/bin/sh\necho " + name + " >>" + r.dir + "/log\n"
		if name == "ln" || name == "mkdir" {
			script += "[ ! -e " + r.dir + "/full ] || exit 1\n"
		}
		r.write("/bin/"+name, script+"exec "+program+` "$@"`)
	}
	r.install("/runtime.sock")
	return r
}

func (r scriptRig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r scriptRig) write(path, text string) {
	r.check(os.MkdirAll(filepath.Dir(r.dir+path), 0o700))
	r.check(os.WriteFile(r.dir+path, []byte(text), 0o700)) //nolint:gosec // some are programs
}

func (r scriptRig) install(runtime string) {
	files, err := Node{Binary: "/crilens", Runtime: r.dir + runtime, Image: r.dir + "/images.sock", Link: CRIOLink}.Files()
	r.check(err)
	r.write(Script, strings.NewReplacer(RunDir, r.dir+RunDir, BypassFile, r.dir+BypassFile).Replace(string(files[0].Data)))
}

// run returns the commands that the script started.
func (r scriptRig) run(verb string, succeeds bool) string {
	r.Helper()
	r.write("/log", "")
	cmd := exec.CommandContext(r.Context(), "/bin/sh", r.dir+Script, verb)
	cmd.Env = []string{"PATH=" + r.dir + "/bin"}
	if out, err := cmd.CombinedOutput(); (err == nil) != succeeds {
		r.Fatalf("%s: error %v: %s", verb, err, out)
	}
	log, err := os.ReadFile(r.dir + "/log")
	r.check(err)
	return strings.Join(strings.Fields(string(log)), " ")
}

func (r scriptRig) require(link, want string) {
	r.Helper()
	if got, err := os.Readlink(r.dir + link); got != r.dir+want {
		r.Errorf("%s leads to %q (%v), want %s", link, got, err, want)
	}
}

func TestTurningToTheRuntimeNeedsNoInode(t *testing.T) {
	r := newScriptRig(t)
	r.run("started", true)
	r.require(CRIOLink, ProxySocket)
	r.require(ImageLink, ProxySocket)
	r.check(os.RemoveAll(r.dir + filepath.Dir(DirectRuntime)))
	r.write("/full", "")
	for range 2 {
		r.run("direct", true)
		r.require(CRIOLink, "/runtime.sock")
		r.require(ImageLink, "/images.sock")
	}
}

func TestTurningNeedsNoInodeWhileTheRuntimeIsDown(t *testing.T) {
	r := newScriptRig(t)
	r.run("started", true)
	r.check(os.Remove(r.dir + "/runtime.sock"))
	r.write("/full", "")
	r.run("direct", true)
	r.require(CRIOLink, "/runtime.sock")
}

func TestNoTurnToTheRelayWithoutAWayBack(t *testing.T) {
	r := newScriptRig(t)
	r.run("ensure", true)
	r.write("/full", "")
	r.run("started", false)
	r.require(CRIOLink, "/runtime.sock")
}

func TestSpareOfAFormerRuntimeIsNotUsed(t *testing.T) {
	r := newScriptRig(t)
	r.run("started", true)
	r.write("/other.sock", "")
	r.install("/other.sock")
	r.run("direct", true)
	r.require(CRIOLink, "/other.sock")
	r.require(DirectRuntime, "/other.sock")
}

func TestScriptStartsFewProcesses(t *testing.T) {
	r := newScriptRig(t)
	r.run("direct", true)
	for _, c := range [][2]string{
		{"started", "ln ln mv ln ln mv readlink readlink"},
		{"started", "readlink readlink"},
		{"ensure", ""},
		{"direct", "mv mv readlink readlink"},
	} {
		if got := r.run(c[0], true); got != c[1] {
			t.Errorf("%s started %q, want %q", c[0], got, c[1])
		}
	}
}

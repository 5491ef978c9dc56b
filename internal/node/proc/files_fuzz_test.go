package proc

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// FuzzProcessFiles reads the files that procfs parses, in which a pod chooses its name, its cgroups and its mounts.
func FuzzProcessFiles(f *testing.F) {
	f.Add("a) Z 1 (\n", "0::/kubepods/"+strings.Repeat("a", 64)+"\n7:freezer:/x:y\n", `36 35 98:0 / /mnt/a\040b rw - fuse.x y rw`+"\n")
	f.Add("", "::\n0:", "1 2 3 4 5 6 7 - 8 9\n")
	root := f.TempDir()
	fs, err := Open(root)
	if err != nil || os.Mkdir(filepath.Join(root, "7"), 0o700) != nil {
		f.Fatal("cannot make a proc folder", err)
	}
	f.Fuzz(func(t *testing.T, name, cgroups, mounts string) {
		stat := "7 (" + name + ") S 3" + strings.Repeat(" 0", 48) + "\n"
		for file, text := range map[string]string{"stat": stat, "cgroup": cgroups, "mountinfo": mounts} {
			if err := os.WriteFile(fs.Path(7, file), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		if got, ok := fs.Stat(7); !ok || got.Comm != name || got.State != 'S' || got.Parent != 3 {
			t.Errorf("the name changed the rest: %+v, %t", got, ok)
		}
		for _, id := range fs.Cgroups(7).ContainerIDs() {
			if len(id) != 64 || !strings.Contains(cgroups, id) {
				t.Errorf("got the container %q", id)
			}
		}
		if m := fs.Mounts(7).Holding("/mnt/a b/c"); m.Point != "" && !Within("/mnt/a b/c", m.Point) {
			t.Errorf("the file is not on %+v", m)
		}
	})
}

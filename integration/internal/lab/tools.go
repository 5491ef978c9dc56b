package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// checkout is the top of the repository, which is above the working directory.
var checkout = sync.OnceValues(func() (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "tools", "fetch")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("the lab runs only inside a checkout of crilens")
})

// Checkout returns the host's path of the repository, which is the same inside a node.
func Checkout(t T) string {
	t.Helper()
	dir, err := checkout()
	if err != nil {
		t.Fatalf("%v", err)
	}
	return dir
}

var made sync.Map

// once makes a thing at most once in a run, however many tests ask, and returns its path.
func once(t T, key string, produce func() (string, error)) string {
	t.Helper()
	entry, _ := made.LoadOrStore(key, sync.OnceValues(produce))
	path, err := entry.(func() (string, error))()
	if err != nil {
		t.Fatalf("%s: %v", key, err)
	}
	return path
}

// Tool returns the folder with the programs of one of the tools of tools/fetch, fetching it if need be.
func Tool(t T, name string) string {
	t.Helper()
	fetch := exec.Command(filepath.Join(Checkout(t), "tools", "fetch"), name)
	return once(t, "fetching "+name, func() (string, error) {
		fetch.Stderr = os.Stderr
		dir, err := fetch.Output()
		return strings.TrimSpace(string(dir)), err
	})
}

// build compiles the command cmd/NAME of a module into bin/. Under sudo the Makefile has done so already, as the user.
func build(t T, module, name string) string {
	t.Helper()
	root := Checkout(t)
	return once(t, "building "+name, func() (string, error) {
		program := filepath.Join(root, "bin", "lab", name)
		if os.Getenv("CRILENS_LAB_PREBUILT") != "" {
			return program, nil
		}
		cmd := exec.Command("go", "-C", filepath.Join(root, module), "build", "-tags", "grpcnotrace", "-o", program, "./cmd/"+name)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		if out, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("%w\n%s", err, out)
		}
		return program, nil
	})
}

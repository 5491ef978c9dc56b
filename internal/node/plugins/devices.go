package plugins

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// deviceDir is fixed by the device plugin API, whatever the kubelet's --root-dir.
const deviceDir = "/var/lib/kubelet/device-plugins"

// Devices lists the node's device plugins while a pod may be waiting for one. It calls none of them: even a second
// ListAndWatch can take a plugin's health reports away from the kubelet.
type Devices struct{}

// Gather adds to Node.Plugins one for each registered resource.
func (Devices) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if !slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool {
		return s.Call.IsZero() && (s.Step.Is(step.Assumed) || s.Deleting) && !s.SkipCostlyCollectors
	}) {
		return nil, nil
	}
	data, err := os.ReadFile(filepath.Join(deviceDir, "kubelet_internal_checkpoint"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var checkpoint struct {
		Data struct{ RegisteredDevices map[string]json.RawMessage }
	}
	if err := json.Unmarshal(data, &checkpoint); err != nil || len(checkpoint.Data.RegisteredDevices) == 0 {
		return nil, err
	}
	var plugins []evidence.Plugin
	resources, served := slices.Sorted(maps.Keys(checkpoint.Data.RegisteredDevices)), servers(context.WithoutCancel(ctx), deviceDir)
	for _, resource := range resources {
		s := serverOf(resource, len(resources), served)
		plugins = append(plugins, evidence.Plugin{Kind: evidence.DevicePlugin, Name: safetext.Name(resource), Socket: safetext.Message(s.socket), PID: s.pid})
	}
	return adding(plugins), nil
}

type server struct {
	socket string
	pid    int
}

// servers lists the sockets on which a plugin listens.
func servers(ctx context.Context, dir string) (found []server) {
	entries, _ := os.ReadDir(dir) // the resources have names without it
	for _, entry := range entries {
		if entry.Type() != fs.ModeSocket || entry.Name() == "kubelet.sock" {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if pid, err := socket.Listener(ctx, path); err == nil {
			found = append(found, server{path, pid})
		}
	}
	return found
}

// serverOf returns zero if the server cannot be told. Only the kubelet's memory says which socket serves a resource. But
// a node with one resource leaves no choice, and plugins that share the directory name their sockets after the vendor and
// the device, as nvidia-gpu.sock for nvidia.com/gpu.
func serverOf(resource string, resources int, servers []server) server {
	if resources == 1 && len(servers) == 1 {
		return servers[0]
	}
	domain, device, _ := strings.Cut(resource, "/")
	vendor := words(domain[:max(strings.LastIndexByte(domain, '.'), 0)])
	fitting := slices.DeleteFunc(slices.Clone(servers), func(s server) bool {
		has := words(filepath.Base(s.socket))
		lacks := func(word string) bool { return !slices.Contains(has, word) }
		return len(vendor) == 0 || lacks(vendor[len(vendor)-1]) || slices.ContainsFunc(words(device), lacks)
	})
	switch {
	case len(fitting) == 0 || slices.ContainsFunc(fitting, func(s server) bool { return s.pid != fitting[0].pid }):
		return server{}
	case len(fitting) > 1:
		return server{pid: fitting[0].pid}
	}
	return fitting[0]
}

func words(name string) []string {
	return strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
}

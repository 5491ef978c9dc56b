package systemd

import (
	"embed"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
)

// The units, and the paths that they use.
const (
	Service  = "crilens.service"
	Socket   = "crilens.socket"
	FailOpen = "crilens-failopen.service"

	RunDir      = "/run/crilens"
	ProxySocket = RunDir + "/proxy.sock"
	// Link is what an installed kubelet dials. It leads to ProxySocket or to the runtime.
	Link = RunDir + "/cri.sock"
	// CRIOLink stands in for Link on CRI-O, where the kubelet picks its source of statistics by the path's end.
	CRIOLink = RunDir + "/run/crio/crio.sock"
	// ImageLink is for a kubelet that has an image endpoint of its own.
	ImageLink = RunDir + "/image.sock"
	// DirectRuntime and DirectImage always lead to where the kubelet went before it was redirected.
	DirectRuntime = RunDir + "/direct/runtime.sock"
	DirectImage   = RunDir + "/direct/image.sock"

	// Script repoints the symlinks. Run it with /bin/sh and "direct", or "started" once the service is ready.
	Script = "/etc/crilens/link.sh"
	// BypassFile keeps the links on the runtime for as long as it exists.
	BypassFile = "/etc/crilens/bypass"
	// TracingFile has the OTEL_* variables of the chart's pod, separated by NUL. It may hold a key, so only root reads it.
	TracingFile = "/etc/crilens/otel.environ"
)

//go:embed units
var templates embed.FS

const notice = "# Written by \"crilens install\", which will write it again. \"crilens uninstall\" removes it.\n"

// plainPath needs no quoting in a unit, a shell script or YAML.
var plainPath = regexp.MustCompile(`^/[\w./+-]+$`)

// Node is what the units need to know about a node.
type Node struct {
	// Binary is the path of crilens.
	Binary string `json:"binary"`
	// UnitDir is the directory for the units.
	UnitDir string `json:"unitDir"`
	// Runtime is the runtime's socket, and Image the kubelet's image endpoint if it has one set.
	Runtime string `json:"runtime"`
	Image   string `json:"image,omitempty"`
	// Link is Link or CRIOLink.
	Link string `json:"link"`
	// KubeletUnit is empty if the kubelet is to be left alone.
	KubeletUnit string `json:"kubeletUnit,omitempty"`
	// Observe asks for observe mode, which has a service and no link.
	Observe bool `json:"observe,omitempty"`
}

// File is a file to write, readable by all.
type File struct {
	Path string
	Data []byte
}

// Files returns the script, the units, and the drop-in that orders the kubelet after them. In observe mode
// there is only the service.
func (n Node) Files() ([]File, error) {
	paths := []string{n.Binary}
	if !n.Observe {
		paths = append(paths, n.Runtime, n.Link)
	}
	if n.Image != "" {
		paths = append(paths, n.Image)
	}
	for _, path := range paths {
		if !plainPath.MatchString(path) {
			return nil, fmt.Errorf("%q cannot go into a unit: it must be an absolute path of letters, digits and . _ + -", path)
		}
	}
	// Package text/template would make the linker keep every exported method of every type, and nodes hold that in memory.
	values := strings.NewReplacer(
		"@Binary@", n.Binary, "@Runtime@", n.Runtime, "@Image@", n.Image, "@Link@", n.Link,
		"@RunDir@", RunDir, "@ProxySocket@", ProxySocket, "@ImageLink@", ImageLink,
		"@DirectRuntime@", DirectRuntime, "@DirectImage@", DirectImage, "@Script@", Script, "@BypassFile@", BypassFile,
	)
	var files []File
	add := func(path string, parts ...string) {
		var texts []string
		for _, part := range parts {
			text, _ := templates.ReadFile("units/" + part) // it is embedded
			texts = append(texts, values.Replace(string(text)))
		}
		files = append(files, File{path, []byte(notice + strings.Join(texts, "\n"))})
	}
	if n.Observe {
		add(filepath.Join(n.UnitDir, Service), "observe.service", "service.conf")
	} else {
		add(Script, "link.sh")
		add(filepath.Join(n.UnitDir, FailOpen), FailOpen)
		add(filepath.Join(n.UnitDir, Socket), Socket)
		add(filepath.Join(n.UnitDir, Service), Service, "service.conf")
	}
	if n.KubeletUnit != "" {
		add(filepath.Join("/etc/systemd/system", n.KubeletUnit+".d", "90-crilens.conf"), "kubelet.conf")
	}
	return files, nil
}

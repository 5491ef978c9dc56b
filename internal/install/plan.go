package install

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/systemd"
)

const (
	// DefaultPrefix is the directory whose bin gets the binary, unless another is asked for.
	DefaultPrefix = "/usr/local"
	// localUnitDir is preferred to /etc, since a unit that lives there cannot be masked.
	localUnitDir = "/usr/local/lib/systemd/system"
)

// plan is what an install has left to do. Making one changes nothing.
type plan struct {
	node systemd.Node
	// binary is the content to put at node.Binary, or nil if it is there.
	binary []byte
	// own are all of crilens's files, and stale those of them that are missing or differ.
	own, stale []systemd.File
	kubelet    drafts
	host       host
}

func makePlan(o Options, h host, earlier *record) (*plan, error) {
	if o.Config.Listen != systemd.ProxySocket {
		return nil, fmt.Errorf("the units serve %s; remove listen (%s) from the configuration", systemd.ProxySocket, o.Config.Listen)
	}
	p := &plan{node: earlier.Node, kubelet: drafts{}, host: h}
	if err := p.placeBinary(o.Prefix); err != nil {
		return nil, err
	}
	p.node.Observe = false
	var err error
	if o.Config.Mode != config.Observe && !o.ServiceOnly {
		err = p.redirect(o)
	} else {
		p.node.Runtime, err = kubelet.DetectRuntime(systemd.ProxySocket, o.Config.RuntimeEndpoint, p.node.Runtime)
		p.node.Link = cmp.Or(p.node.Link, linkFor(p.node.Runtime))
	}
	if err != nil {
		return nil, err
	}
	if o.Config.Mode == config.Observe {
		p.node = inObserveMode(p.node)
	}
	if p.own, err = p.node.Files(); err != nil {
		return nil, err
	}
	for _, f := range p.own {
		if target, _ := os.Readlink(f.Path); target == os.DevNull {
			return nil, fmt.Errorf(`%s is masked; run "systemctl unmask %[1]s" first`, filepath.Base(f.Path))
		}
		if now, _ := os.ReadFile(f.Path); !bytes.Equal(now, f.Data) {
			p.stale = append(p.stale, f)
		}
	}
	return p, nil
}

// BinaryIn is where an install with that prefix puts the binary.
func BinaryIn(prefix string) string { return filepath.Join(prefix, "bin", "crilens") }

// placeBinary leaves a binary that a package or "make install" has placed where it is, and copies any other.
func (p *plan) placeBinary(prefix string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	switch {
	case prefix != "":
		if p.node.Binary, err = filepath.Abs(BinaryIn(prefix)); err != nil {
			return err
		}
	case self == BinaryIn("/usr") || self == BinaryIn(DefaultPrefix):
		p.node.Binary = self
	case p.node.Binary == "":
		p.node.Binary = BinaryIn(DefaultPrefix)
	}
	if p.node.UnitDir == "" {
		p.node.UnitDir = kubelet.AdminUnitDir
		if strings.HasPrefix(p.node.Binary, "/usr/") && mountedEarly() && writable(localUnitDir) {
			p.node.UnitDir = localUnitDir
		}
	}
	ours, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	dir := filepath.Dir(p.node.Binary)
	if !executable(dir) {
		return refusePrefix(dir + " is mounted noexec")
	}
	if there, _ := os.ReadFile(p.node.Binary); bytes.Equal(ours, there) {
		return nil
	}
	if !writable(dir) {
		return refusePrefix(dir + " cannot be written to")
	}
	p.binary = ours
	return nil
}

func (p *plan) redirect(o Options) error {
	l, err := currentLayout()
	if err != nil {
		return refuseUnknownLayout(err)
	}
	n := &p.node
	n.KubeletUnit = kubeletUnit
	if !IsOwn(l.RuntimeEndpoint) && l.ConfigErr == nil && o.Config.RuntimeEndpoint == "" {
		n.Runtime = l.RuntimeEndpoint
	} else if n.Runtime, err = kubelet.DetectRuntime(systemd.ProxySocket, o.Config.RuntimeEndpoint, n.Runtime); err != nil {
		return err
	}
	n.Link = linkFor(n.Runtime)
	if l.RuntimeEndpoint != n.Link {
		if err := l.redirect(p.kubelet, runtimeEndpoint, l.RuntimeFrom, n.Link); err != nil {
			return refuseUnknownLayout(err)
		}
	}
	if l.ImageFrom == (kubelet.Origin{}) {
		n.Image = ""
	} else if !IsOwn(l.ImageEndpoint) {
		n.Image = l.ImageEndpoint
		if err := l.redirect(p.kubelet, imageEndpoint, l.ImageFrom, systemd.ImageLink); err != nil {
			return refuseUnknownLayout(err)
		}
	}
	return p.host.checkSurvivesBoot(p.kubelet)
}

func currentLayout() (*layout, error) {
	if running, err := kubelet.Find(); err == nil {
		return readLayout(kubelet.UnitDirs, &running.Settings)
	}
	return readLayout(kubelet.UnitDirs, nil)
}

func linkFor(runtime string) string {
	if strings.HasSuffix(runtime, "run/crio/crio.sock") {
		return systemd.CRIOLink
	}
	return systemd.Link
}

// IsOwn reports whether an endpoint is one of the sockets or links of an installed crilens.
func IsOwn(endpoint string) bool {
	return strings.HasPrefix(strings.TrimPrefix(endpoint, "/var"), systemd.RunDir+"/")
}

func (p *plan) print(w io.Writer) {
	fmt.Fprintf(w, "Runtime  %s\n", p.node.Runtime)
	if p.node.Image != "" {
		fmt.Fprintf(w, "Images   %s\n", p.node.Image)
	}
	if !p.node.Observe {
		fmt.Fprintf(w, "Link     %s\n", p.node.Link)
	}
	fmt.Fprintln(w)
	if p.binary != nil {
		fmt.Fprintf(w, "write    %s\n", p.node.Binary)
	}
	for _, f := range p.stale {
		fmt.Fprintf(w, "write    %s\n", f.Path)
	}
	if p.host.resetsEtc() {
		fmt.Fprintln(w, "         This node resets /etc when it boots. Install again after each boot, as the Helm chart does.")
	}
	for _, path := range slices.Sorted(maps.Keys(p.kubelet)) {
		before, after := strings.Split(drafts{}.read(path), "\n"), strings.Split(p.kubelet[path], "\n")
		fmt.Fprintf(w, "change   %s\n", path)
		printMissing(w, "-", before, after)
		printMissing(w, "+", after, before)
		if filepath.Base(path) == overrideName {
			fmt.Fprintln(w, "         This copy hides later changes to the package's own line: uninstall before you upgrade the kubelet.")
		}
	}
}

func printMissing(w io.Writer, mark string, lines, from []string) {
	for _, line := range lines {
		if line != "" && !slices.Contains(from, line) {
			fmt.Fprintf(w, "         %s %s\n", mark, line)
		}
	}
}

// nearestExisting returns dir, or else the closest directory above it that exists.
func nearestExisting(dir string) string {
	for !exists(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

func writable(dir string) bool {
	// A dry run without root should still show root's plan.
	err := unix.Access(nearestExisting(dir), unix.W_OK)
	return err == nil || errors.Is(err, unix.EACCES)
}

func executable(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(nearestExisting(dir), &fs) != nil || fs.Flags&unix.ST_NOEXEC == 0
}

// refusePrefix refuses a place for the binary, and names one that would do.
func refusePrefix(reason string) error {
	advice := "name a directory that is writable and not noexec with --prefix, or the chart's value prefix"
	for _, prefix := range []string{"/home/kubernetes", "/opt"} { // the first is GKE's
		if dir := filepath.Dir(BinaryIn(prefix)); exists(prefix) && writable(dir) && executable(dir) {
			advice = fmt.Sprintf("use --prefix %s, or the chart's value prefix=%[1]s", prefix)
			break
		}
	}
	return fmt.Errorf("%s, so nothing was changed; %s", reason, advice)
}

// mountedEarly reports whether /usr/local is there when systemd loads its units. It is not where it is a mount of its
// own, as on SUSE, or a link into /var, as under ostree.
func mountedEarly() bool {
	if _, err := os.Readlink(DefaultPrefix); err == nil {
		return false
	}
	// The chart's pod has a mount table of its own.
	return proc.Node.Mounts(1).Holding(DefaultPrefix).Point != DefaultPrefix
}

package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

const crioVariable = "CRILENS_LAB_CRIO"

// With CRILENS_LAB_CRIO set, every node runs CRI-O from that folder in place of containerd.
var (
	// Runtime is Containerd or CRIO.
	Runtime       = ByRuntime(Containerd, CRIO)
	RuntimeSocket = ByRuntime("/run/containerd/containerd.sock", "/run/crio/crio.sock")
)

// ByRuntime picks what holds for the runtime of this run.
func ByRuntime[V any](containerd, crio V) V {
	if os.Getenv(crioVariable) != "" {
		return crio
	}
	return containerd
}

// usesCrun reports whether CRI-O runs its containers with the crun of its folder.
func usesCrun() bool { return Runtime == CRIO && os.Getenv("CRILENS_LAB_CRUN") != "" }

// CRIOPrograms returns the host's paths of CRI-O's programs, and fails the test without them.
func CRIOPrograms(t T) (programs []string) {
	t.Helper()
	names, dir := []string{"crio", "pinns", "conmon"}, os.Getenv(crioVariable)
	if usesCrun() {
		names = append(names, "crun")
	}
	for _, name := range names {
		program := filepath.Join(dir, name)
		if _, err := os.Stat(program); err != nil || !filepath.IsAbs(dir) {
			t.Fatalf("set %s to the absolute path of a folder with the programs %v; it is %q", crioVariable, names, dir)
		}
		programs = append(programs, program)
	}
	return programs
}

const crioConfigFile = "/etc/crio/lab.conf"

// CRIOStore is where CRI-O keeps its images and containers by default.
const CRIOStore = "/var/lib/containers/storage"

// setUpCRIO follows the links to the node's other programs.
func (n *Node) setUpCRIO() {
	n.t.Helper()
	if o := n.options; o.Containerd != Containerd2 || o.LocalPull || o.ProxySnapshotter || o.NRI {
		n.t.Fatalf("this test is about containerd, and %s is set", crioVariable)
	}
	for _, program := range CRIOPrograms(n.t) {
		n.check(os.Symlink(program, n.clear("/usr/local/bin/"+filepath.Base(program))), "linking a program")
	}
	// Layers are downloaded to /var/tmp, which is the host's. The node has no cgroup for huge pages, so it must seem to have none.
	n.Run("sh", "-ec", `mkdir -p /var/lib/lab/var-tmp; mount --bind /var/lib/lab/var-tmp /var/tmp
		[ ! -e "$0" ] || mount -t tmpfs tmpfs "$0"`, "/sys/kernel/mm/hugepages")
	n.writeCRIOConfig("cgroupfs")
}

// provisionCRIO copies the programs to a guest, with the libraries that are installed beside them or that it lacks.
func (n *Node) provisionCRIO() {
	n.t.Helper()
	known := n.Run("ldconfig", "-p")
	for _, program := range CRIOPrograms(n.t) {
		n.CopyProgram(program, "/opt/crio/bin/"+filepath.Base(program))
		resolved, err := filepath.EvalSymlinks(program)
		n.check(err, "finding a program")
		linked, _ := exec.Command("ldd", resolved).Output() // a static program has none
		for _, library := range linkedLibrary.FindAllStringSubmatch(string(linked), -1) {
			if filepath.Dir(library[2]) == filepath.Join(resolved, "../../lib") {
				n.CopyProgram(library[2], "/opt/crio/lib/"+library[1])
			} else if !strings.Contains(known, library[1]) {
				n.CopyProgram(library[2], "/usr/local/lib/"+library[1])
			}
		}
	}
	n.Run("sh", "-ec", "ldconfig; ln -s /opt/crio/bin/* /opt/runc/runc /usr/local/bin/; conmon --version")
	// udev would give a new veth another address, which then fails the CNI CHECK that CRI-O makes.
	n.WriteFile("/etc/systemd/network/10-lab-veth.link", "[Match]\nDriver=veth bridge\n[Link]\nMACAddressPolicy=none\n")
	n.Run("udevadm", "control", "--reload")
	n.writeCRIOConfig("systemd")
	n.WriteFile(VendorUnits+"/crio.service", "[Unit]\nBefore=kubelet.service\n[Service]\nType=notify\nTimeoutStartSec=0\n"+
		"ExecStart=/usr/local/bin/crio --config="+crioConfigFile+"\n[Install]\nWantedBy=multi-user.target\n")
	n.Run("sh", "-c", "systemctl enable --now crio || { journalctl --no-pager --output=cat --lines=8 --unit=crio | cut -c1-400; false; }")
}

var linkedLibrary = regexp.MustCompile(`(\S+) => (/\S+)`)

func (n *Node) writeCRIOConfig(cgroupDriver string) {
	n.t.Helper()
	if usesCrun() {
		n.Run("ln", "-sf", "crun", "/usr/local/bin/runc")
	}
	config := fmt.Sprintf(crioConfig, cgroupDriver, pauseImage, cniConfigDir)
	for _, handler := range []string{"runc", RuntimeHandler} {
		config += fmt.Sprintf(crioHandler, handler, fault.RuncWrapper)
	}
	n.WriteFile(crioConfigFile, config)
	n.WriteFile("/etc/containers/policy.json", `{"default": [{"type": "insecureAcceptAnything"}]}`)
	n.writeCRIORegistries()
}

// writeCRIORegistries has the lab's registry stand in for the public ones. All speak plain HTTP.
func (n *Node) writeCRIORegistries(others ...string) {
	n.t.Helper()
	var config string
	for _, host := range append(others, registry.Host) {
		config += fmt.Sprintf("[[registry]]\nlocation = %q\ninsecure = true\n", host)
	}
	for _, domain := range []string{"*.io", "*.aws"} {
		config += fmt.Sprintf("[[registry]]\nprefix = %q\nmirror = [{location = %q, insecure = true}]\n", domain, registry.Host)
	}
	n.WriteFile("/etc/containers/registries.conf", config)
}

const crioConfig = `[crio]
storage_driver = "overlay"

[crio.runtime]
cgroup_manager = %q
default_runtime = "runc"
pinns_path = "/usr/local/bin/pinns"
irqbalance_config_restore_file = "disable"
disable_hostport_mapping = true # it needs iptables or nft

[crio.image]
pause_image = %q
pause_command = ""
signature_policy = "/etc/containers/policy.json"

[crio.network]
network_dir = %q
plugin_dirs = ["/opt/cni/bin"]
`

const crioHandler = `
[crio.runtime.runtimes.%s]
runtime_path = %q
runtime_root = "/run/runc"
monitor_path = "/usr/local/bin/conmon"
monitor_cgroup = "pod"
monitor_env = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
`

package lab

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"time"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/machine"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// booting lets two nodes boot at a time. A boot takes a core for some seconds, and many would starve the running tests.
var booting = make(chan struct{}, 2)

// boot brings up a node, or fails the test and leaves nothing.
func boot(t T, options Options) *Node {
	t.Helper()
	options.Containerd = cmp.Or(options.Containerd, Containerd2)
	if options.Init == nil {
		options.Init = &plainInit{}
	}
	labnode, crilens := build(t, "integration", "labnode"), build(t, ".", "crilens")
	tools := []string{Tool(t, "kubernetes")}
	if Runtime == Containerd {
		tools = append(tools, Tool(t, string(options.Containerd)))
	}
	if options.Jaeger {
		tools = append(tools, Tool(t, "jaeger"))
	}
	cni := Tool(t, "cni")

	booting <- struct{}{}
	defer func() { <-booting }()
	began := time.Now()
	n := newNode(t, options)
	ready := false
	defer func() {
		if !ready {
			n.dumpLogs()
			_ = n.close()
		}
	}()

	for _, dir := range tools {
		n.LinkPrograms(dir, "/usr/local/bin")
	}
	n.LinkPrograms(cni, "/opt/cni/bin")
	n.CopyProgram(crilens, CrilensProgram)
	for path := range fault.Programs {
		n.CopyProgram(labnode, path)
	}
	n.Mkdir(staticPodDir)
	if options.Diskless {
		root := ByRuntime(n.Folders.ContainerdRoot, CRIOStore)
		n.Mkdir(root)
		n.Run("mount", "-t", "tmpfs", "-o", "size=512m,mode=711", "tmpfs", root)
	}
	ByRuntime(n.writeContainerdConfig, n.setUpCRIO)()
	n.writeKubeletConfig()
	n.WriteConfig(options.Config)
	n.runtimeConn = n.dialGRPC(RuntimeSocket)
	n.CRI = newCRI(n.runtimeConn)

	n.startComponents()
	n.WaitReady()
	if options.Favoured {
		n.check(n.Machine.Favour(20), "favouring the node")
	}
	ready = true
	t.Logf("the node was Ready after %.1fs", time.Since(began).Seconds())
	return n
}

// newNode returns a machine with a network, a registry and a cluster's credentials, on which no component runs yet.
func newNode(t T, options Options) *Node {
	t.Helper()
	busybox := filepath.Join(Tool(t, "busybox"), "busybox")
	name, ip := NodeName, NodeIP
	if options.joins != nil {
		name, ip = secondName, secondIP
	}
	config := machine.Config{Program: build(t, "integration", "labnode"), Hostname: name}
	config.Init, config.InitEnv = options.Init.Command()
	m, err := machine.Start(config)
	if err != nil {
		t.Fatalf("%v", err)
	}
	n := &Node{t: t, node: &node{
		Name: name, ip: ip, Machine: m, Folders: options.folders(), options: options,
		HTTP: &http.Client{Transport: &http.Transport{DialContext: m.Dial}, Timeout: Patience},
	}}
	n.Mkdir(logDir)
	n.setUpNetwork(busybox)
	if options.joins != nil {
		n.join(options.joins, busybox)
	}
	n.serveRegistry(busybox)
	n.writeCredentials()
	return n
}

func (n *Node) startComponents() {
	n.t.Helper()
	controlPlane := n.options.joins == nil
	if controlPlane {
		n.Start(Etcd)
		n.launch(APIServer)
	}
	if n.options.Jaeger {
		n.Start(Jaeger)
	}
	n.prepareRuntimePlugins()
	n.Start(Runtime)
	n.Pull(pauseImage)
	n.Pull(BusyboxImage)
	if controlPlane {
		n.waitServing(APIServer)
	}
	if !n.options.WithoutCrilens || n.options.observes() {
		n.Start(Crilens)
	}
	if n.options.Controllers {
		n.launch(ControllerManager)
		n.launch(Scheduler)
	}
	if n.options.APIRelay {
		n.startAPIRelay()
	}
	if n.options.endpoint() == KubeletLink {
		n.check(os.Symlink(ProxySocket, n.clear(KubeletLink)), "linking to the proxy")
	}
	n.Start(Kubelet)
}

// WaitReady waits until the API server has the node as Ready.
func (n *Node) WaitReady() {
	n.t.Helper()
	n.Eventually("the node is Ready", func() error {
		node, err := n.Client.CoreV1().Nodes().Get(context.Background(), n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		for _, condition := range node.Status.Conditions {
			if condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue {
				return nil
			}
		}
		return fmt.Errorf("its conditions are %v", node.Status.Conditions)
	})
}

// setUpNetwork gives the node an address and a default route that leads nowhere.
func (n *Node) setUpNetwork(busybox string) {
	n.t.Helper()
	n.Run(busybox, "sh", "-ec", `
		ip() { "$0" ip "$@"; }
		ip link set lo up
		ip link add lab0 type bridge
		ip addr add `+n.ip+`/24 dev lab0
		ip link set lab0 up
		ip route add default dev lab0`, busybox)
	n.WriteFile("/etc/hosts", "127.0.0.1 localhost "+registry.Host+"\n"+n.ip+" "+n.Name+"\n")
	n.WriteFile("/etc/resolv.conf", "nameserver 127.0.0.1\n")
	n.WriteFile("/etc/machine-id", "1ab01ab01ab01ab01ab01ab01ab01ab0\n")
	n.WriteFile(cniConfigDir+"/10-lab.conflist", cniConfig)
}

var cniConfig = `{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true,
   "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "` + filepath.Base(fault.CNIPlugin) + `"}
]}`

func (n *Node) serveRegistry(busybox string) {
	n.t.Helper()
	var err error
	n.Busybox, err = registry.BusyboxLayer(busybox)
	n.check(err, "building the busybox image")
	if n.Registry == nil {
		n.Registry = &registry.Registry{}
		n.Registry.Add("busybox", oci.ImageConfig{}, n.Busybox)
		n.Registry.Add("pause", pauseConfig, n.Busybox)
	}
	listener, err := n.Machine.Listen(":80")
	n.check(err, "opening the registry's port")
	n.registryServer = &http.Server{Handler: n.Registry, ReadHeaderTimeout: Patience}
	go func() { _ = n.registryServer.Serve(listener) }()
}

// LinkPrograms puts a symlink to each program of a folder of the host, such as a Tool, into a folder of the node.
func (n *Node) LinkPrograms(hostDir, dir string) {
	n.t.Helper()
	programs, err := os.ReadDir(hostDir)
	n.check(err, "listing programs")
	for _, program := range programs {
		n.check(os.Symlink(filepath.Join(hostDir, program.Name()), n.clear(dir+"/"+program.Name())), "linking a program")
	}
}

// StartMachine returns the bare namespaces of a node, with no component, which end with the test.
func StartMachine(t T) *machine.Machine {
	t.Helper()
	requireRoot(t)
	m, err := machine.Start(machine.Config{Program: build(t, "integration", "labnode"), Hostname: NodeName})
	if err != nil {
		t.Fatalf("%v", err)
	}
	// The test may have closed it, and seen the outcome.
	t.Cleanup(func() { _ = m.Close() })
	return m
}

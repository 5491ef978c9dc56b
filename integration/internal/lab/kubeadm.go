package lab

import (
	"maps"
	"slices"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

var kubeadmConfig = `
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: ` + joinToken + `}]
localAPIEndpoint: {advertiseAddress: ` + NodeIP + `}
nodeRegistration: {name: control-plane, criSocket: "unix://` + RuntimeSocket + `"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.0
networking: {serviceSubnet: 10.96.0.0/24}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
serializeImagePulls: false
# Setting up ten faults on an emulated processor takes longer than the default.
runtimeRequestTimeout: 15m
`

// joinToken admits the guest. The cluster has no route out, and ends with the test.
const joinToken = "labjoi.0123456789abcdef"

// startKubeadmControlPlane starts a control plane beside the guest, to spare the emulated processor, and returns the
// command with which the guest joins it.
func (n *Node) startKubeadmControlPlane() (join []string) {
	n.t.Helper()
	n.Start(Etcd)
	n.Start(APIServer)
	n.launch(ControllerManager)
	n.launch(Scheduler)
	const config, kubeconfig = "/etc/kubernetes/kubeadm.yaml", "/etc/kubernetes/phases.conf"
	n.WriteFile(config, kubeadmConfig)
	// With the default kubeconfig, kubeadm would first set up the rights of an administrator that it has made itself.
	n.Run("cp", AdminKubeconfig, kubeconfig)
	for _, phase := range [][]string{{"upload-config", "all"}, {"bootstrap-token"}} {
		n.Run(slices.Concat([]string{"kubeadm", "init", "phase"}, phase, []string{"--config", config, "--kubeconfig", kubeconfig})...)
	}
	return []string{"kubeadm", "join", NodeIP + ":6443", "--token", joinToken, "--discovery-token-unsafe-skip-ca-verification",
		"--ignore-preflight-errors=SystemVerification"}
}

// guestContainerdConfig is in the older format, which both versions read.
const guestContainerdConfig = `version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + pauseImage + `"
registry = {config_path = "` + registriesDir + `"}
cni = {conf_dir = "` + cniConfigDir + `", bin_dir = "/opt/cni/bin"}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {BinaryName = "` + fault.RuncWrapper + `", SystemdCgroup = true}
`

// provision gives the guest what differs from one run to the next.
func (n *Node) provision(options GuestOptions, labnode, crilens string) {
	n.t.Helper()
	n.CopyProgram(crilens, CrilensProgram)
	n.CopyProgram(labnode, fault.CNIPlugin)
	n.Run(append([]string{"sh", "-ec", `for program; do [ -e "$program" ] || install -D "$0" "$program"; done`, fault.CNIPlugin},
		slices.Collect(maps.Keys(fault.Programs))...)...)
	n.WriteFile("/etc/hosts", "127.0.0.1 localhost\n"+NodeIP+" "+registry.Host+"\n"+GuestIP+" "+NodeName+"\n")
	n.WriteFile(cniConfigDir+"/10-lab.conflist", cniConfig)
	n.Mkdir("/etc/kubernetes/manifests") // or the kubelet logs an error every second
	n.WriteConfig(options.Config)
	if Runtime == CRIO {
		n.provisionCRIO()
		return
	}
	n.WriteFile(containerdConfig, guestContainerdConfig)
	n.writeRegistryHosts()
	containerd, oci := "/opt/containerd-2", "/opt/runc/runc"
	if options.DebianRuntime {
		containerd, oci = "/usr/bin", "/usr/bin/crun"
	}
	n.Run("sh", "-ec", `ln -s "$0"/containerd "$0"/containerd-shim-runc-v2 "$0"/ctr /usr/local/bin/; ln -s "$1" /usr/local/bin/runc
		systemctl enable --now containerd`, containerd, oci)
}

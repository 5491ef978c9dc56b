package lab

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

const (
	containerdConfig = "/etc/containerd/config.toml"
	staticPodDir     = "/etc/kubernetes/lab-manifests"
	cniConfigDir     = "/etc/cni/lab.d"
	registriesDir    = "/etc/containerd/lab-certs.d"
)

// RuntimeHandler is a second handler of containerd's, the same as its default, for a RuntimeClass to name.
const RuntimeHandler = "other"

// WriteConfig replaces crilens's config file, as Options.Config describes. It restarts nothing.
func (n *Node) WriteConfig(text string) {
	n.t.Helper()
	n.requirePrivate("a new config")
	if !strings.Contains(text, "metricsAddress") {
		text += "\nmetricsAddress: " + MetricsAddress + "\n"
	}
	n.WriteFile(CrilensConfig, text)
}

func (n *Node) writeKubeletConfig() {
	n.t.Helper()
	base := fmt.Sprintf(`
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://%s
staticPodPath: %s
serializeImagePulls: %t
registryPullQPS: 0
tlsCertFile: %[4]s/kubelet.crt
tlsPrivateKeyFile: %[4]s/kubelet.key
authentication: {x509: {clientCAFile: %[4]s/ca.crt}}
cgroupDriver: cgroupfs
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
volumePluginDir: /var/lib/lab/volume-plugins
`, n.options.endpoint(), staticPodDir, !n.options.ParallelPulls, pkiDir)
	var config, overrides map[string]json.RawMessage
	n.check(yaml.Unmarshal([]byte(base), &config), "reading the kubelet's config")
	n.check(yaml.Unmarshal([]byte(n.options.Kubelet), &overrides), "reading Options.Kubelet")
	maps.Copy(config, overrides)
	text, err := yaml.Marshal(config)
	n.check(err, "encoding the kubelet's config")
	n.WriteFile(KubeletConfig, string(text))
}

func (n *Node) writeContainerdConfig() {
	n.t.Helper()
	template, runtimes := containerd2Config, `plugins."io.containerd.cri.v1.runtime"`
	if n.options.Containerd == Containerd16 {
		template, runtimes = containerd16Config, `plugins."io.containerd.grpc.v1.cri"`
	}
	const defaultDownloads = 3
	downloads := cmp.Or(n.options.MaxConcurrentDownloads, defaultDownloads)
	// containerd 2 falls back to a local pull if its CRI plugin's limit is not the default.
	localDownloads := defaultDownloads
	if n.options.LocalPull || n.options.Containerd == Containerd16 {
		localDownloads = downloads
	}
	snapshotter, pluginTables := n.options.runtimePluginConfig()
	config := strings.NewReplacer(
		"$SNAPSHOTTER", snapshotter, "$STATISTICS", n.options.statisticsPeriod(),
		"$ROOT", n.Folders.ContainerdRoot, "$STATE", n.Folders.ContainerdState, "$PAUSE", pauseImage,
		"$CNI", cniConfigDir, "$REGISTRIES", registriesDir, "$DOWNLOADS", fmt.Sprint(downloads),
		"$LOCAL_DOWNLOADS", fmt.Sprint(localDownloads), "$LOCAL_PULL", fmt.Sprint(n.options.LocalPull),
	).Replace(template)
	for _, handler := range []string{"runc", RuntimeHandler} {
		config += fmt.Sprintf(`
[%s.containerd.runtimes.%s]
runtime_type = "io.containerd.runc.v2"
options = {BinaryName = %q}
`, runtimes, handler, fault.RuncWrapper)
	}
	n.WriteFile(containerdConfig, config+pluginTables)
	n.writeRegistryHosts()
}

func (n *Node) writeRegistryHosts() {
	n.t.Helper()
	for _, host := range []string{"_default", registry.Host} {
		// containerd 1.6 rejects a file without a host table.
		n.WriteFile(registriesDir+"/"+host+"/hosts.toml", fmt.Sprintf("server = %[1]q\n[host.%[1]q]\n", "http://"+registry.Host))
	}
}

// restrict_oom_score_adj lets both versions run without CAP_SYS_RESOURCE. AppArmor's profiles would be the host's.
const containerd2Config = `version = 3
root = "$ROOT"
state = "$STATE"
imports = []

[plugins."io.containerd.cri.v1.images"]
snapshotter = "$SNAPSHOTTER"
pinned_images = {sandbox = "$PAUSE"}
registry = {config_path = "$REGISTRIES"}
use_local_image_pull = $LOCAL_PULL
max_concurrent_downloads = $LOCAL_DOWNLOADS

[plugins."io.containerd.transfer.v1.local"]
max_concurrent_downloads = $DOWNLOADS

[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
cni = {conf_dir = "$CNI"}
stats_collect_period = "$STATISTICS"
`

const containerd16Config = `version = 2
root = "$ROOT"
state = "$STATE"
disabled_plugins = ["io.containerd.snapshotter.v1.aufs"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE"
registry = {config_path = "$REGISTRIES"}
max_concurrent_downloads = $LOCAL_DOWNLOADS
restrict_oom_score_adj = true
disable_apparmor = true
cni = {conf_dir = "$CNI", bin_dir = "/opt/cni/bin"}

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "$SNAPSHOTTER"
`

// jaegerConfig keeps traces in memory, and serves OTLP on the standard ports.
const jaegerConfig = `
service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines: {traces: {receivers: [otlp], exporters: [jaeger_storage_exporter]}}
  telemetry: {metrics: {level: none}}
extensions:
  jaeger_storage: {backends: {memory: {memory: {max_traces: 100000}}}}
  jaeger_query: {storage: {traces: memory}}
receivers:
  otlp: {protocols: {grpc: {endpoint: "127.0.0.1:4317"}, http: {endpoint: "127.0.0.1:4318"}}}
exporters:
  jaeger_storage_exporter: {trace_storage: memory}
`

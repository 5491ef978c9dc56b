# Required: the image that "make image" pushed, as REGISTRY/NAME:TAG.
image: ""
imagePullSecrets: []

# observe runs crilens in the pod: it installs nothing, keeps only its history on the node, and leaves the kubelet alone.
# proxy installs crilens on the node, between the kubelet and the runtime, to time every call and cut those that hang.
mode: proxy

# The nodes to run on. The proxy requires it: its first install restarts the kubelet of every node that matches, all at
# once, so choose a label of your own and add it to a few nodes at a time.
nodeSelector: {}
# The pod's affinity. Each of its required node terms also gets the rules that keep off Fargate and virtual nodes.
affinity: {}

# The configuration file; see docs/configuration.md. For example, {probes: {goroutines: false}} keeps
# crilens from reading the memory of the kubelet and the runtime, which an intrusion detector may report.
config: {}

# The container's variables, as in a pod. In proxy mode the node's service gets those named OTEL_*, and no others.
# For a collector that needs a key, put OTEL_EXPORTER_OTLP_HEADERS in a Secret: envFrom: [{secretRef: {name: otlp}}].
# A changed Secret takes effect when the pods restart.
env: []
envFrom: []

# true takes the proxy and the history off the selected nodes. Nothing else does: not deleting its pods, and not "helm uninstall".
uninstall: false

# The directory whose bin gets the binary, for nodes with a read-only /usr. Empty means /usr/local.
prefix: ""

# On OpenShift, the SecurityContextConstraints that the pod may use: privileged, or one of your own that admits it.
# The chart then adds a service account with that one right.
scc: ""

# How many nodes a change reaches at a time, and for how long each must stay Ready before it goes on.
maxUnavailable: 1
minReadySeconds: 10

# A free port on each node's loopback address, for the readiness probe.
readinessPort: 9465

priorityClassName: system-node-critical
tolerations:
  - operator: Exists
podAnnotations: {}
podLabels: {}
# The requests default to what docs/performance.md measured with 110 pods, rounded up: 10m and 64Mi in observe mode,
# and 15m and 96Mi in proxy mode. There they reserve room for the node's service, to which the pod's limits do not apply.
resources: {}

# For the Prometheus operator. The labels are those by which your Prometheus selects such objects.
podMonitor:
  enabled: false # needs config.metricsAddress, such as ":9464"
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Unit says how to run a component.
type Unit struct {
	Name Component
	Argv []string
	// Env is added to machine.Env.
	Env []string
	// Log is the file to which its output must be appended.
	Log string
}

// Init is a node's PID 1, and the way to have it run components. A value serves one node.
type Init interface {
	// Command is what becomes PID 1, before any file of the node is written; nil is the lab's own reaper.
	Command() (argv, env []string)
	// Start starts a unit without waiting for it to serve.
	Start(n *Node, unit Unit) error
	// Stop asks a component to end, without waiting.
	Stop(n *Node, c Component) error
	// PID is the component's main process, or 0 when it is not running.
	PID(n *Node, c Component) int
}

// plainInit runs components as daemons under the reaper.
type plainInit struct{ pids sync.Map }

func (*plainInit) Command() (argv, env []string) { return nil, nil }

func (p *plainInit) Start(n *Node, unit Unit) error {
	pid, err := n.Machine.Spawn(unit.Log, unit.Env, unit.Argv...)
	p.pids.Store(unit.Name, pid)
	return err
}

func (p *plainInit) Stop(n *Node, c Component) error {
	if c == APIServer {
		// Asked politely, it waits a minute for its watches.
		return n.Machine.Signal(p.PID(n, c), syscall.SIGKILL)
	}
	return n.Machine.Signal(p.PID(n, c), syscall.SIGTERM)
}

func (p *plainInit) PID(n *Node, c Component) int {
	if c == Crilens {
		// A reload may have handed over to a new relay.
		if pid := n.newestCrilens("run"); pid != 0 {
			return pid
		}
	}
	if pid, started := p.pids.Load(c); started {
		if process, alive := n.Machine.Process(pid.(int)); alive {
			return process.PID
		}
	}
	return 0
}

const etcdURL = "http://127.0.0.1:2379"

var otlpEnv = []string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318", "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"}

func (n *Node) unit(c Component) Unit {
	n.t.Helper()
	unit := Unit{Name: c, Log: logFile(c)}
	var args string
	switch c {
	case Etcd:
		args = "--data-dir=/run/etcd --unsafe-no-fsync --log-level=warn --heartbeat-interval=100 --election-timeout=500 " +
			"--listen-client-urls=" + etcdURL + " --advertise-client-urls=" + etcdURL
		// With one thread it wakes no second for each request.
		unit.Env = []string{"GOGC=300", "GOMAXPROCS=1"}
	case APIServer:
		args = strings.ReplaceAll(`--etcd-servers=`+etcdURL+` --advertise-address=`+NodeIP+`
			--service-cluster-ip-range=10.96.0.0/24 --allow-privileged --enable-bootstrap-token-auth --enable-priority-and-fairness=false
			--etcd-count-metric-poll-period=0 --etcd-db-metric-poll-interval=0
			--authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --disable-admission-plugins=ServiceAccount
			--client-ca-file=PKI/ca.crt --tls-cert-file=PKI/apiserver.crt --tls-private-key-file=PKI/apiserver.key
			--kubelet-client-certificate=PKI/apiserver.crt --kubelet-client-key=PKI/apiserver.key
			--kubelet-preferred-address-types=InternalIP --service-account-issuer=`+apiServerURL+`
			--service-account-key-file=PKI/apiserver.key --service-account-signing-key-file=PKI/apiserver.key `, "PKI", pkiDir) + n.options.APIServer
		if testing.Testing() && !n.options.Controllers {
			args = leanAPIServer() + " " + args
		}
		// Fewer collections take a good part off its start.
		unit.Env = []string{"GOGC=300"}
		if testing.Testing() {
			unit.Env = append(unit.Env, "GOMAXPROCS=1") // as for etcd; a benchmark needs its full speed
		}
	case ControllerManager:
		args = "--kubeconfig=" + AdminKubeconfig + " --leader-elect=false --secure-port=0 --root-ca-file=" + pkiDir + "/ca.crt " +
			"--service-account-private-key-file=" + pkiDir + "/apiserver.key --controllers=*,bootstrapsigner " +
			"--cluster-signing-cert-file=" + pkiDir + "/ca.crt --cluster-signing-key-file=" + pkiDir + "/ca.key " + n.options.ControllerManager
	case Scheduler:
		args = "--kubeconfig=" + AdminKubeconfig + " --leader-elect=false --secure-port=0"
	case Jaeger:
		n.WriteFile("/etc/jaeger.yaml", jaegerConfig)
		args = "--config=/etc/jaeger.yaml"
	case Containerd:
		args = "--config=" + containerdConfig
		if n.options.Jaeger {
			// Only calls that come with a sampled trace are traced, which leaves out the kubelet's polls.
			unit.Env = append([]string{"OTEL_SERVICE_NAME=containerd", "OTEL_TRACES_SAMPLER=parentbased_always_off", "OTEL_BSP_SCHEDULE_DELAY=500"}, otlpEnv...)
		}
	case CRIO:
		args = "--config=" + crioConfigFile + " --config-dir="
		unit.Env = []string{"TMPDIR=/var/tmp"} // for the files of an exec
	case Crilens:
		args = "run --config " + CrilensConfig + " --runtime-endpoint " + RuntimeSocket
		if n.options.observes() {
			args += " --mode observe"
		}
		if n.options.Jaeger {
			unit.Env = append(unit.Env, otlpEnv...)
		}
		unit.Env = append(unit.Env, n.options.Env...)
	case Kubelet:
		args = "--config=" + KubeletConfig + " --kubeconfig=" + kubeletKubeconfig + " --node-ip=" + n.ip + " --v=2"
		if n.options.APIRelay {
			args = strings.Replace(args, kubeletKubeconfig, relayedKubeconfig, 1)
		}
		if n.options.CredentialProvider {
			args += n.providerFlags()
		}
		if n.options.MovedFolders {
			args += " --root-dir=" + n.Folders.KubeletRoot
		}
	default:
		n.t.Fatalf("the lab does not start the %s", c)
	}
	unit.Argv = append([]string{"/usr/local/bin/" + string(c)}, strings.Fields(args)...)
	return unit
}

// leanAPIServer has flags for a cluster without controllers. It leaves out API groups that do nothing without them, and
// has watch caches for little besides pods and nodes: each cache takes CPU time even while nothing happens.
func leanAPIServer() string {
	off := strings.Fields("autoscaling/v1 autoscaling/v2 batch/v1 certificates.k8s.io/v1 flowcontrol.apiserver.k8s.io/v1")
	uncached := strings.Fields(`configmaps endpoints limitranges namespaces persistentvolumeclaims persistentvolumes podtemplates
		replicationcontrollers resourcequotas secrets serviceaccounts services
		controllerrevisions.apps daemonsets.apps deployments.apps replicasets.apps statefulsets.apps
		mutatingwebhookconfigurations.admissionregistration.k8s.io validatingwebhookconfigurations.admissionregistration.k8s.io
		validatingadmissionpolicies.admissionregistration.k8s.io validatingadmissionpolicybindings.admissionregistration.k8s.io
		apiservices.apiregistration.k8s.io customresourcedefinitions.apiextensions.k8s.io
		leases.coordination.k8s.io endpointslices.discovery.k8s.io runtimeclasses.node.k8s.io
		ingressclasses.networking.k8s.io ingresses.networking.k8s.io ipaddresses.networking.k8s.io
		networkpolicies.networking.k8s.io servicecidrs.networking.k8s.io
		poddisruptionbudgets.policy priorityclasses.scheduling.k8s.io
		clusterrolebindings.rbac.authorization.k8s.io clusterroles.rbac.authorization.k8s.io
		rolebindings.rbac.authorization.k8s.io roles.rbac.authorization.k8s.io
		deviceclasses.resource.k8s.io resourceclaims.resource.k8s.io resourceclaimtemplates.resource.k8s.io resourceslices.resource.k8s.io
		csidrivers.storage.k8s.io csinodes.storage.k8s.io csistoragecapacities.storage.k8s.io storageclasses.storage.k8s.io
		volumeattachments.storage.k8s.io volumeattributesclasses.storage.k8s.io`)
	return "--runtime-config=" + strings.Join(off, "=false,") + "=false --watch-cache-sizes=" + strings.Join(uncached, "#0,") + "#0"
}

// serving reports why a component does not answer yet.
func (n *Node) serving(ctx context.Context, c Component) error {
	switch c {
	case Etcd:
		return n.get(ctx, etcdURL+"/health", io.Discard)
	case APIServer:
		return n.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	case Jaeger:
		return errors.Join(n.get(ctx, jaegerURL+"/api/services", io.Discard), n.accepts(ctx, "tcp", "127.0.0.1:4318"))
	case Containerd, CRIO:
		_, err := n.CRI.Version(ctx, &runtimeapi.VersionRequest{})
		return err
	case Crilens:
		if n.options.observes() {
			return n.accepts(ctx, "unix", AdminSocket)
		}
		return n.accepts(ctx, "unix", ProxySocket)
	case Kubelet:
		return n.get(ctx, "http://127.0.0.1:10248/healthz", io.Discard)
	}
	return nil
}

func (n *Node) accepts(ctx context.Context, network, address string) error {
	conn, err := n.Machine.Dial(ctx, network, address)
	if err != nil {
		return err
	}
	return conn.Close()
}

func (n *Node) get(ctx context.Context, url string, body io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := n.HTTP.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("GET %s: %s", url, response.Status)
	}
	_, err = io.Copy(body, response.Body)
	return err
}

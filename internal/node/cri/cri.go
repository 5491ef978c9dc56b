// Package cri asks the runtime, directly and read-only, what it holds.
package cri

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"

	events "github.com/containerd/containerd/api/services/events/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	maxReply = 64 << 20
	// tryLimit is how long one try may stay unanswered before another takes its place.
	tryLimit = 2 * time.Minute

	sourceAnnotation = "kubernetes.io/config.source"
	uidLabel         = "io.kubernetes.pod.uid"
)

// Collector lists the runtime, with at most one try outstanding. It is not safe for concurrent use.
type Collector struct {
	socket string
	conn   *grpc.ClientConn

	lists try.One[answer]
	// network belongs to the outstanding try.
	network network

	latest evidence.Runtime
	asked  time.Time // when the runtime was first asked without answering since
	// signals has the runtime's answers for otherSignals.
	signals map[string]bool
}

type answer struct {
	runtime evidence.Runtime
	err     error
}

// New returns a collector for the runtime at that socket, which need not be there.
func New(endpoint string) *Collector {
	return &Collector{socket: endpoint, conn: socket.GRPC(endpoint, tryLimit, maxReply), network: network{gap: statusGap}}
}

// Close ends the connection, and with it the outstanding calls.
func (p *Collector) Close() {
	_ = p.conn.Close()
	p.lists.Wait(context.Background())
	p.network.status.Wait(context.Background())
}

// Gather finds Node.Runtime. If ctx ends first, the lists are the previous ones and the try goes on.
func (p *Collector) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if !p.lists.Outstanding() {
		p.takeAnswer() // it may have come since the last inspection
		p.asked = cmp.Or(p.asked, time.Now())
		p.lists.Start(nil, func() answer {
			runtime, err := p.ask()
			return answer{runtime, err}
		})
	}
	if p.lists.Wait(ctx) {
		p.takeAnswer()
	} else {
		p.latest.Down = ""
	}
	runtime := p.latest
	runtime.Socket, runtime.OtherSignal = p.socket, p.otherSignals(ctx, in.Steps)
	if !p.asked.IsZero() {
		runtime.Silent, err = time.Since(p.asked), errors.New("the runtime does not answer")
	} else if runtime.Down != "" {
		err = errors.New(runtime.Down)
	}
	return func(to *evidence.Inspection) { to.Node.Runtime = runtime }, err
}

func (p *Collector) takeAnswer() {
	a, _ := p.lists.Latest()
	switch {
	case a.err == nil:
		p.latest, p.asked = a.runtime, time.Time{}
	case status.Code(a.err) != codes.DeadlineExceeded:
		p.latest.Down, p.asked = safetext.Message(status.Convert(a.err).Message()), time.Time{}
		p.latest.Refuses = status.Code(a.err) != codes.Unavailable
	}
}

func (p *Collector) ask() (evidence.Runtime, error) {
	ctx, cancel := context.WithTimeout(context.Background(), tryLimit)
	defer cancel()
	client := api.NewRuntimeServiceClient(p.conn)
	runtime := evidence.Runtime{Listed: time.Now()}

	version, err := client.Version(ctx, &api.VersionRequest{})
	if err != nil {
		return runtime, err
	}
	runtime.Name, runtime.Version = safetext.Name(version.GetRuntimeName()), safetext.Name(version.GetRuntimeVersion())
	sandboxes, err := client.ListPodSandbox(ctx, &api.ListPodSandboxRequest{})
	if err != nil {
		return runtime, err
	}
	containers, err := client.ListContainers(ctx, &api.ListContainersRequest{})
	if err != nil {
		return runtime, err
	}
	runtime.Pods = group(sandboxes.GetItems(), containers.GetContainers())
	state := p.network.latest(client)
	runtime.NetworkNotReady, runtime.Layout = state.problem, state.layout
	return runtime, nil
}

var states = map[api.ContainerState]evidence.ContainerState{
	api.ContainerState_CONTAINER_CREATED: evidence.Created,
	api.ContainerState_CONTAINER_RUNNING: evidence.Running,
	api.ContainerState_CONTAINER_EXITED:  evidence.Exited,
}

func group(sandboxes []*api.PodSandbox, containers []*api.Container) map[string]*evidence.RuntimePod {
	slices.SortFunc(sandboxes, func(a, b *api.PodSandbox) int { return cmp.Compare(a.GetCreatedAt(), b.GetCreatedAt()) })
	slices.SortFunc(containers, func(a, b *api.Container) int { return cmp.Compare(a.GetCreatedAt(), b.GetCreatedAt()) })

	pods, bySandbox := map[string]*evidence.RuntimePod{}, map[string]*evidence.RuntimePod{}
	for _, s := range sandboxes {
		m := s.GetMetadata()
		ref := evidence.PodRef{Namespace: safetext.Name(m.GetNamespace()), Name: safetext.Name(m.GetName()), UID: safetext.Name(m.GetUid())}
		if pods[ref.UID] == nil {
			pods[ref.UID] = &evidence.RuntimePod{Pod: ref}
		}
		pod := pods[ref.UID]
		pod.Labels, pod.FromAPI = s.GetLabels(), s.GetAnnotations()[sourceAnnotation] == "api"
		pod.Sandboxes = append(pod.Sandboxes, evidence.Sandbox{
			ID: safetext.Name(s.GetId()), Ready: s.GetState() == api.PodSandboxState_SANDBOX_READY,
			Handler: safetext.Name(s.GetRuntimeHandler()), Attempt: m.GetAttempt(), Created: time.Unix(0, s.GetCreatedAt()),
			Foreign: s.GetLabels()[uidLabel] != m.GetUid(),
		})
		bySandbox[s.GetId()] = pod
	}
	for _, c := range containers {
		if pod := bySandbox[c.GetPodSandboxId()]; pod != nil {
			pod.Containers = append(pod.Containers, evidence.Container{
				ID: safetext.Name(c.GetId()), SandboxID: safetext.Name(c.GetPodSandboxId()),
				Name: safetext.Name(c.GetMetadata().GetName()), Attempt: c.GetMetadata().GetAttempt(),
				State: cmp.Or(states[c.GetState()], evidence.UnknownState), Created: time.Unix(0, c.GetCreatedAt()),
				Foreign: c.GetLabels()[uidLabel] != pod.Pod.UID,
			})
		}
	}
	return pods
}

// Version makes the call without which a kubelet does not start.
func Version(ctx context.Context, endpoint string) (name, version string, err error) {
	conn := socket.GRPC(endpoint, 20*time.Second, maxReply)
	defer conn.Close()
	reply, err := api.NewRuntimeServiceClient(conn).Version(ctx, &api.VersionRequest{})
	return safetext.Name(reply.GetRuntimeName()), safetext.Name(reply.GetRuntimeVersion()), err
}

// Reachable reports whether anything serves the socket.
func Reachable(endpoint string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_, err := socket.Listener(ctx, endpoint)
	return err
}

const (
	// statusGap is how often the kubelet itself calls Status.
	statusGap = 5 * time.Second
	// statusWait is how long the lists wait for Status.
	statusWait = 200 * time.Millisecond
)

// network follows the runtime's view of the pod network. For Status, containerd takes the lock of its CNI library and
// runs the plugins, even after its caller has left. So a call is never cancelled, and only one runs at a time.
type network struct {
	status try.One[runtimeStatus]
	gap    time.Duration
}

type runtimeStatus struct {
	// problem is the reason for which the network is not ready.
	problem string
	layout  evidence.Layout
}

func (n *network) latest(client api.RuntimeServiceClient) runtimeStatus {
	if time.Since(n.status.Began()) >= n.gap {
		n.status.Start(nil, func() runtimeStatus { return askStatus(client) })
	}
	try.WaitAll(context.Background(), statusWait-time.Since(n.status.Began()), &n.status)
	state, _ := n.status.Latest()
	return state
}

func askStatus(client api.RuntimeServiceClient) runtimeStatus {
	state, _ := client.Status(context.Background(), &api.StatusRequest{Verbose: true})
	found := runtimeStatus{layout: layoutIn(state.GetInfo())}
	for _, c := range state.GetStatus().GetConditions() {
		if c.GetType() == api.NetworkReady && !c.GetStatus() {
			found.problem = redact.Error(cmp.Or(c.GetMessage(), c.GetReason(), "NetworkReady is false"))
		}
	}
	return found
}

// LeasesDir is where host-local keeps a directory for each network, unless it is told otherwise.
const LeasesDir = "/var/lib/cni/networks"

// layoutIn reads containerd's verbose status. That has its whole configuration, credentials included: keep nothing else.
func layoutIn(info map[string]string) evidence.Layout {
	var config struct{ ContainerdRootDir, StateDir string }
	var cni struct {
		PluginConfDir string
		Networks      []struct{ Config struct{ Source string } }
	}
	// Other runtimes say other things, or nothing.
	_, _ = json.Unmarshal([]byte(info["config"]), &config), json.Unmarshal([]byte(info["cniconfig"]), &cni)
	layout := evidence.Layout{Root: config.ContainerdRootDir, CNIConfig: cni.PluginConfDir}
	if config.StateDir != "" {
		layout.State = path.Dir(config.StateDir) // that is the CRI plugin's own, which need not exist
	}
	for _, network := range cni.Networks {
		layout.Pools = append(layout.Pools, poolsIn(network.Config.Source)...)
	}
	return layout
}

type hostLocalRange struct{ Subnet, RangeStart, RangeEnd string }

func poolsIn(conflist string) (pools []evidence.AddressPool) {
	var network struct {
		Name    string
		Plugins []struct {
			IPAM struct {
				Type, DataDir string
				hostLocalRange
				Ranges [][]hostLocalRange
			}
		}
	}
	_ = json.Unmarshal([]byte(conflist), &network) // Another plugin's fields may have other types.
	for _, plugin := range network.Plugins {
		ipam := plugin.IPAM
		if ipam.Type != "host-local" {
			continue
		}
		for _, set := range append(ipam.Ranges, []hostLocalRange{ipam.hostLocalRange}) {
			pool := evidence.AddressPool{Dir: path.Join(cmp.Or(ipam.DataDir, LeasesDir), network.Name)}
			for _, r := range set {
				if ends, ok := r.ends(); ok {
					pool.Ranges = append(pool.Ranges, ends)
				}
			}
			if len(pool.Ranges) > 0 {
				pools = append(pools, pool)
			}
		}
	}
	return pools
}

// ends leaves out the subnet's own address and, for IPv4, its broadcast address.
func (r hostLocalRange) ends() (evidence.AddressRange, bool) {
	subnet, err := netip.ParsePrefix(r.Subnet)
	if err != nil {
		return evidence.AddressRange{}, false
	}
	top := subnet.Addr().AsSlice()
	for bit := subnet.Bits(); bit < 8*len(top); bit++ {
		top[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(top)
	if last.Is4() {
		last = last.Prev()
	}
	start, _ := netip.ParseAddr(r.RangeStart)
	end, _ := netip.ParseAddr(r.RangeEnd)
	return evidence.AddressRange{First: cmp.Or(start, subnet.Masked().Addr().Next()), Last: cmp.Or(end, last)}, true
}

// eventFilter leaves out the events of exec processes, which each exec probe would cause.
const eventFilter = `namespace=="k8s.io",topic~="^/(containers/(create|delete)|tasks/(start|delete))$"`

// FollowEvents calls changed when a container is made, starts, ends or is removed, and when the runtime goes away. It
// returns when ctx ends, or at once if the runtime is not containerd.
//
// The CRI's own stream of events will not do: containerd 1.7 gives each event to only one of its readers, so crilens
// would take them from the kubelet.
func FollowEvents(ctx context.Context, endpoint string, changed func()) {
	const connectLimit, retry, maxEvent = 2 * time.Second, 2 * time.Second, 1 << 20
	conn := socket.GRPC(endpoint, connectLimit, maxEvent)
	defer conn.Close()
	for ; ctx.Err() == nil; try.Pause(ctx, retry) {
		stream, err := events.NewEventsClient(conn).Subscribe(ctx, &events.SubscribeRequest{Filters: []string{eventFilter}})
		for err == nil {
			_, err = stream.Recv()
			changed()
		}
		if status.Code(err) == codes.Unimplemented {
			return
		}
	}
}

// otherSignals is for Runtime.OtherSignal. It asks once about each running container of the pods that are being stopped.
func (p *Collector) otherSignals(ctx context.Context, steps []evidence.Snapshot) map[string]bool {
	others, answered := map[string]bool{}, map[string]bool{}
	for _, s := range steps {
		pod := p.latest.Pods[s.Pod.UID]
		if pod == nil || !s.Deleting && !s.Stopping() {
			continue
		}
		for _, c := range pod.Containers {
			other, known := p.signals[c.ID]
			if !known && c.State == evidence.Running {
				annotation := p.latest.Profile().SignalAnnotation
				reply, err := api.NewRuntimeServiceClient(p.conn).ContainerStatus(ctx, &api.ContainerStatusRequest{ContainerId: c.ID, Verbose: annotation != ""})
				other, known = hasOtherSignal(reply, annotation), status.Code(err) != codes.DeadlineExceeded
			}
			if others[c.ID] = other || !known; known {
				answered[c.ID] = other
			}
		}
	}
	p.signals = answered
	return others
}

// hasOtherSignal keeps nothing else of a verbose status, which has the container's environment.
func hasOtherSignal(reply *api.ContainerStatusResponse, annotation string) bool {
	var info struct {
		RuntimeSpec struct{ Annotations map[string]string }
	}
	_ = json.Unmarshal([]byte(reply.GetInfo()["info"]), &info) // A status that is not verbose has none.
	named := strings.TrimPrefix(strings.ToUpper(info.RuntimeSpec.Annotations[annotation]), "SIG")
	signal := reply.GetStatus().GetStopSignal()
	return signal != api.Signal_SIGNAL_RUNTIME_DEFAULT && signal != api.Signal_SIGNAL_SIGTERM || !slices.Contains([]string{"", "TERM", "15"}, named)
}

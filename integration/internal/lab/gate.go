package lab

import (
	"fmt"
	"net"
	"net/http"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Gate keeps hooks, probes and containers waiting until it is opened, at the latest when the test ends.
type Gate struct {
	n      *Node
	dir    string
	opened chan struct{}
	open   func()
}

// NewGate returns a gate that is shut.
func (n *Node) NewGate() *Gate {
	n.t.Helper()
	g := &Gate{n: n, dir: "/var/lib/lab/gates/" + n.unique("gate"), opened: make(chan struct{})}
	n.Mkdir(g.dir)
	g.open = sync.OnceFunc(func() {
		close(g.opened)
		n.WriteFile(g.dir+"/open", "")
	})
	n.t.Cleanup(g.open)
	return g
}

// Open lets all that waits go on.
func (g *Gate) Open() { g.open() }

// Command waits at the gate, in a pod that has the option Mount.
func (*Gate) Command() []string {
	return []string{"sh", "-c", "until [ -e /gate/open ]; do sleep 0.5; done"}
}

// Mount is the PodOption that shows the gate to the containers that the pod has so far.
func (g *Gate) Mount(pod *corev1.Pod) {
	source := corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: g.dir}}
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "gate", VolumeSource: source})
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, corev1.VolumeMount{Name: "gate", MountPath: "/gate"})
		}
	}
}

// HTTP returns a hook whose request waits at the gate.
func (g *Gate) HTTP() *corev1.LifecycleHandler {
	g.n.t.Helper()
	l, err := g.n.Machine.Listen("127.0.0.1:0")
	g.n.check(err, "listening for a hook")
	server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		select {
		case <-g.opened:
		case <-r.Context().Done():
		}
	})}
	go func() { _ = server.Serve(l) }()
	g.n.t.Cleanup(func() { _ = server.Close() })
	host, port, err := net.SplitHostPort(l.Addr().String())
	g.n.check(err, fmt.Sprint("reading ", l.Addr()))
	return &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Host: host, Port: intstr.Parse(port)}}
}

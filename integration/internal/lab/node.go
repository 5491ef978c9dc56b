package lab

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/crilens/crilens/integration/internal/lab/machine"
	"github.com/crilens/crilens/integration/internal/lab/pki"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// Node is one test's view of a node.
type Node struct {
	*node
	// Namespace is the test's own. Its pods are deleted when the test ends.
	Namespace string

	t T
	// inGuest sends commands and files to the guest.
	inGuest bool
	// snapshots has status and explain pass the running crilens by.
	snapshots bool
}

// node is what all views of a node have in common.
type node struct {
	// Name is NodeName, except on a node from AddNode.
	Name string
	// Machine has the node's processes, files and network: Dial, Listen, Spawn, Signal, Processes.
	Machine *machine.Machine
	Folders Folders
	// Client is a cluster administrator's, made from REST.
	Client kubernetes.Interface
	REST   *rest.Config
	// HTTP reaches IP addresses of the node's network.
	HTTP *http.Client
	// CRI talks to containerd directly.
	CRI      CRI
	Registry *registry.Registry
	// Busybox is the base layer of the lab's images.
	Busybox registry.Layer

	ip             string
	authority      *pki.Identity
	options        Options
	guest          *guest // nil unless the kubelet runs in one
	shared         bool
	serial         atomic.Int64
	registryServer *http.Server
	runtimeConn    *grpc.ClientConn
	// apiRelay is locked while the relay of Options.APIRelay is stopped.
	apiRelay sync.RWMutex
}

// For returns a view of the same node for a subtest, with a namespace of its own.
func (n *Node) For(t T) *Node {
	t.Helper()
	view := &Node{node: n.node, t: t, inGuest: n.inGuest}
	words := strings.Trim(notInName.ReplaceAllString(strings.ToLower(strings.TrimPrefix(t.Name(), "Test")), "-"), "-")
	view.Namespace = view.NewNamespace(view.unique(strings.TrimRight(words[:min(len(words), 20)], "-")))
	t.Cleanup(func() {
		if t.Failed() {
			view.dump()
		}
	})
	return view
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// unique makes a name that no other test on the node has.
func (n *node) unique(stem string) string {
	return fmt.Sprintf("%s-%d", stem, n.serial.Add(1))
}

// NewNamespace makes a further namespace, whose pods are deleted when the test ends.
func (n *Node) NewNamespace(name string) string {
	n.t.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}
	_, err := n.Client.CoreV1().Namespaces().Create(context.Background(), namespace, metav1.CreateOptions{})
	n.check(err, "creating a namespace")
	if n.shared {
		n.t.Cleanup(func() {
			grace := metav1.DeleteOptions{GracePeriodSeconds: new(int64(1))}
			n.check(n.Client.CoreV1().Pods(name).DeleteCollection(context.Background(), grace, metav1.ListOptions{}), "deleting the test's pods")
		})
	}
	return name
}

func (n *Node) check(err error, doing string) {
	n.t.Helper()
	if err != nil {
		n.t.Fatalf("%s: %v", doing, err)
	}
}

func (n *Node) requirePrivate(what string) {
	n.t.Helper()
	if n.shared {
		n.t.Fatalf("%s would disturb the other tests on this node: use lab.Start", what)
	}
}

func (n *node) close() error {
	var errs []error
	if n.runtimeConn != nil {
		errs = append(errs, n.runtimeConn.Close())
	}
	if n.registryServer != nil {
		errs = append(errs, n.registryServer.Close())
	}
	return errors.Join(append(errs, n.Machine.Close())...)
}

// Package scripted puts the real crilens among stand-ins for the runtime, the kubelet, the API server and the collector.
// It is for what a real node cannot be made to do: more pods than fit on one, and answers that no runtime should give.
package scripted

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	runtimeSocket = "/run/scripted.sock"
	kubeconfig    = "/run/kubeconfig"
	logFile       = "/var/log/crilens.log"
	maxMessage    = 64 << 20
)

// Node is crilens and its stand-ins. Its methods fail the test, so call them from the test's goroutine.
type Node struct {
	Runtime   *Runtime
	API       *API
	Collector *Collector
	// CRI leads through crilens.
	CRI lab.CRI

	t     *testing.T
	relay int
}

// Run calls test with a node whose crilens has this config. All of it happens inside a throwaway machine.
func Run(t *testing.T, config string, test func(*Node)) {
	t.Helper()
	if !lab.Inside(t) {
		return
	}
	n := &Node{
		t: t, Collector: &Collector{},
		Runtime: &Runtime{sandboxes: map[string]*cri.PodSandbox{}, containers: map[string]*cri.Container{}},
		API:     &API{pods: map[types.UID]*corev1.Pod{}, changed: make(chan struct{})},
	}
	t.Cleanup(func() {
		if log := n.Log(); t.Failed() {
			fmt.Fprintf(t.Output(), "crilens's log ends:\n%s\n", log[max(0, len(log)-3000):])
		}
	})
	// Nothing is stopped: it all ends with the machine.
	n.serveRuntime()
	n.startCrilens(config)
	n.connectKubelet()
	n.Eventually("crilens sees the kubelet and the API server", func() error {
		out, err := n.Crilens("status", "-o", "json")
		if err != nil || !strings.Contains(out, `"proxy"`) || strings.Contains(out, `"notes"`) {
			return errors.Join(err, errors.New(out))
		}
		return nil
	})
	n.warmUp()
	test(n)
}

// warmUp has the observer open its connection to the image service, which would otherwise look like a leak.
func (n *Node) warmUp() {
	pod := n.Pod("scripted", "first")
	n.Must(pod.Do(n.t.Context(), (*Pod).Create, (*Pod).RunSandbox))
	n.Eventually("the observer asks about an image", func() error {
		if _, err := n.Status(); err != nil || !n.Runtime.askedAboutImage.Load() {
			return errors.Join(err, errors.New("it has not"))
		}
		return nil
	})
	n.Must(pod.Do(n.t.Context(), (*Pod).Delete, (*Pod).StopSandbox, (*Pod).Remove))
}

func (n *Node) serveRuntime() {
	listener, err := net.Listen("unix", runtimeSocket)
	n.Must(err)
	server := grpc.NewServer(grpc.UnaryInterceptor(n.Runtime.follow), grpc.MaxRecvMsgSize(maxMessage))
	cri.RegisterRuntimeServiceServer(server, n.Runtime)
	cri.RegisterImageServiceServer(server, n.Runtime)
	go func() { _ = server.Serve(listener) }()
}

func (n *Node) startCrilens(config string) {
	api, collector := httptest.NewServer(n.API.handler()), httptest.NewServer(n.Collector)
	// How many idle connections a client keeps is a matter of timing.
	api.Config.SetKeepAlivesEnabled(false)
	collector.Config.SetKeepAlivesEnabled(false)
	n.Must(os.WriteFile(kubeconfig, fmt.Appendf(nil, `{"current-context": "c",
		"contexts": [{"name": "c", "context": {"cluster": "c"}}], "clusters": [{"name": "c", "cluster": {"server": %q}}]}`, api.URL), 0o600))
	n.Must(os.MkdirAll(filepath.Dir(lab.CrilensConfig), 0o755))
	n.Must(os.WriteFile(lab.CrilensConfig, fmt.Appendf(nil,
		"runtimeEndpoint: %s\nkubeconfig: %s\nmetricsAddress: %s\ntracing: {endpoint: %q, protocol: http/protobuf}\n%s",
		runtimeSocket, kubeconfig, lab.MetricsAddress, collector.URL, config), 0o600))
	log, err := os.Create(logFile)
	n.Must(err)
	defer log.Close()
	relay := exec.Command(lab.CrilensProgram, "run")
	relay.Stderr = log
	n.Must(relay.Start())
	n.relay = relay.Process.Pid
	n.Eventually("crilens listens", func() error {
		if !strings.Contains(n.Log(), "relaying") {
			return errors.New("it has not said so")
		}
		return nil
	})
}

// connectKubelet also lists the sandboxes every second, by which crilens knows a kubelet.
func (n *Node) connectKubelet() {
	conn, err := grpc.NewClient("unix://"+lab.ProxySocket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)))
	n.Must(err)
	n.CRI = lab.CRI{RuntimeServiceClient: cri.NewRuntimeServiceClient(conn), ImageServiceClient: cri.NewImageServiceClient(conn)}
	go func() {
		for ; ; time.Sleep(time.Second) {
			_, _ = n.CRI.ListPodSandbox(context.Background(), &cri.ListPodSandboxRequest{})
		}
	}()
}

// Must ends the test on an error.
func (n *Node) Must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatalf("%.2000v", err)
	}
}

// Eventually waits until check returns nil.
func (n *Node) Eventually(what string, check func() error) {
	n.t.Helper()
	for began := time.Now(); ; time.Sleep(min(50*time.Millisecond+time.Since(began)/5, time.Second)) {
		if err := check(); err == nil {
			return
		} else if time.Since(began) > lab.Patience {
			n.t.Fatalf("waited %s until %s: %.2000v", lab.Patience, what, err)
		}
	}
}

// Crilens runs a command, and returns all that it printed.
func (n *Node) Crilens(args ...string) (string, error) {
	out, err := exec.Command(lab.CrilensProgram, args...).CombinedOutput()
	return string(out), err
}

// Status asks the observer, and fails where the command would fall back to a snapshot.
func (n *Node) Status(flags ...string) (status lab.Status, err error) {
	out, err := n.Crilens(append([]string{"status", "-o", "json"}, flags...)...)
	if err != nil || json.Unmarshal([]byte(out), &status) != nil || status.Source != "proxy" {
		return status, errors.Join(err, fmt.Errorf("status says: %.300s", out))
	}
	return status, nil
}

// Metrics scrapes crilens.
func (n *Node) Metrics() lab.Metrics {
	n.t.Helper()
	response, err := (&http.Client{Timeout: lab.Patience, Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + lab.MetricsAddress + "/metrics")
	n.Must(err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	n.Must(err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(string(text)))
	n.Must(err)
	return lab.Metrics{Text: string(text), Families: families}
}

// WaitMetric waits until the sum of a metric's series with these labels has a value.
func (n *Node) WaitMetric(want int, name string, labels ...string) {
	n.t.Helper()
	n.Eventually(fmt.Sprintf("%s%v is %d", name, labels, want), func() error {
		if sum := n.Metrics().Sum(name, labels...); int(sum) != want {
			return fmt.Errorf("it is %v", sum)
		}
		return nil
	})
}

// Usage measures both processes.
func (n *Node) Usage() (usage lab.Usages) {
	n.t.Helper()
	n.Eventually("crilens tells its usage", func() (err error) {
		usage, err = lab.MeasureUsage("", n.relay)
		return err
	})
	return usage
}

// Log is all that crilens has logged.
func (n *Node) Log() string {
	log, _ := os.ReadFile(logFile)
	return string(log)
}

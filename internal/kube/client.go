// Package kube talks to the API server as the node: it watches the node's pods, and writes events and
// conditions. It knows only the core API group, which keeps client-go's other groups out of the relay's memory.
package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"
)

const (
	// The kubelet's own defaults. They let a full node's pods each have an event at once.
	qps, burst = 50, 100
	// requestLimit ends a request to a server that hangs.
	requestLimit = 10 * time.Second
)

// Identity says as whom to connect. Node may be empty.
type Identity struct {
	Kubeconfig, Node string
}

// Client is a connection as one node.
type Client struct {
	rest *rest.RESTClient
	node string
	// kubeletMinor is from the latest read of the Node.
	kubeletMinor atomic.Uint32
}

// Connect reads the kubeconfig. It makes no request.
func Connect(id Identity) (*Client, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: id.Kubeconfig}
	file, err := rules.Load()
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	config, err := clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", id.Kubeconfig, err)
	}
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.ContentType, config.UserAgent = runtime.ContentTypeProtobuf, "crilens"
	config.QPS, config.Burst, config.WarningHandler = qps, burst, rest.NoWarnings{}
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", id.Kubeconfig, err)
	}
	return &Client{rest: client, node: cmp.Or(id.Node, certifiedNode(config), Hostname())}, nil
}

// certifiedNode is the name in a node's client certificate, which on a cloud need not be the host's.
func certifiedNode(config *rest.Config) string {
	data := config.CertData
	if len(data) == 0 {
		data, _ = os.ReadFile(config.CertFile) // there may be a token instead
	}
	chain, _ := cert.ParseCertsPEM(data) // without one, the node goes by its host's name
	for _, c := range chain {
		if name, ok := strings.CutPrefix(c.Subject.CommonName, "system:node:"); ok {
			return name
		}
	}
	return ""
}

// Hostname is the name that a kubelet gives its node unless told otherwise.
func Hostname() string {
	name, _ := os.Hostname()
	return strings.ToLower(strings.TrimSpace(name))
}

// WriteEvent creates the event, or updates the one of that name. A node may not read events, so it just tries.
func (c *Client) WriteEvent(ctx context.Context, event *corev1.Event) error {
	create := func() error {
		return c.rest.Post().Namespace(event.Namespace).Resource("events").Body(event).Timeout(requestLimit).Do(ctx).Error()
	}
	update := func() error {
		patch, err := json.Marshal(struct {
			Metadata      metav1.ObjectMeta `json:"metadata"`
			Message       string            `json:"message"`
			Count         int32             `json:"count"`
			LastTimestamp metav1.Time       `json:"lastTimestamp"`
		}{metav1.ObjectMeta{Annotations: event.Annotations}, event.Message, event.Count, event.LastTimestamp})
		if err != nil {
			return err
		}
		return c.rest.Patch(types.MergePatchType).Namespace(event.Namespace).Resource("events").Name(event.Name).
			Body(patch).Timeout(requestLimit).Do(ctx).Error()
	}
	if event.Count > 1 {
		if err := update(); !apierrors.IsNotFound(err) {
			return err
		}
	}
	if err := create(); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return update()
}

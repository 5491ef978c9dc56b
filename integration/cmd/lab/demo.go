package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// demoBudgets spare the viewer the defaults. A pull counts as stalled only after 30s without a byte.
const demoBudgets = "{RunPodSandbox: 10s, PostStartHook: 10s, PullImage: 35s}"

// demo shows a healthy pod and three stuck ones, as a user would see them.
func demo(r *run, _ []string) {
	say("Starting a throwaway node: etcd, the API server, containerd, crilens and the kubelet.")
	n := lab.Start(r, lab.Options{Config: "budgets: " + demoBudgets})
	n.Namespace = n.NewNamespace("shop")

	say("Creating four pods. One is healthy; the others meet a CNI plugin that waits for a lock,\n" +
		"a postStart hook that never returns, and a registry that stops half-way through a layer.")
	image := n.Registry.Add("shop/search", oci.ImageConfig{}, n.Busybox, registry.RandomLayer(24<<20))
	image.StallAfter(12 << 20)
	web, cart, search := n.Pod("web"), n.Pod("cart", lab.PostStart(lab.Exec("sleep", "9999"))), n.Pod("search", lab.Image(image.Ref))
	cni := n.HangCNI(web, lab.CNIHang{Lock: true})
	stuck := []*corev1.Pod{n.Create(web), n.Create(cart), n.Create(search)}
	n.RunPod("healthy")

	say("Waiting for the budgets to run out, which the demo has shortened to\n" + demoBudgets + ".")
	for _, pod := range stuck {
		n.WaitPodEvent(pod, "StepOverBudget")
		fmt.Printf("  %s has a warning\n", pod.Name)
	}

	say("This is all that Kubernetes itself has to say:")
	show(r, n, "kubectl -n shop get pods")
	say("With crilens, each pod's events say why:")
	for _, pod := range stuck {
		show(r, n, "kubectl -n shop describe pod "+pod.Name+" | sed -n '/^Events:/,$p'")
	}
	say("On the node, there is the evidence and what to do:")
	show(r, n, "crilens status")
	for _, pod := range stuck {
		show(r, n, "crilens explain shop/"+pod.Name)
	}

	say("Releasing the lock and letting the registry go on.")
	cni.Lift()
	image.Lift()
	n.WaitRunning(web)
	n.WaitRunning(search)
	show(r, n, "kubectl -n shop get pods")
	show(r, n, "crilens explain shop/web")
	say("Ending the node. To look around on one yourself: make lab")
}

func say(text string) {
	fmt.Printf("\n# %s\n", strings.ReplaceAll(text, "\n", "\n# "))
}

// show runs a command line on the node, on the viewer's own terminal.
func show(r *run, n *lab.Node, line string) {
	fmt.Printf("\n$ %s\n", line)
	cmd := n.Command(context.Background(), "bash", "-o", "pipefail", "-c", line)
	cmd.Env = append(cmd.Env, "TERM="+os.Getenv("TERM"), "NO_COLOR="+os.Getenv("NO_COLOR"))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		r.Fatalf("%s: %v", line, err)
	}
}

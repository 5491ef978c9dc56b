package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// demoBudgets spare the viewer the defaults. A pull counts as stalled only after 30s without a byte.
const demoBudgets = "{RunPodSandbox: 10s, PostStartHook: 10s, PullImage: 35s}"

// demo shows stuck pods as a user would see them: through kubectl with crilens in observe mode, and then with the proxy.
func demo(r *run, _ []string) {
	say("Starting a throwaway cluster. crilens runs on its node in observe mode, beside a kubelet that it leaves alone.")
	options := lab.Options{Config: "budgets: " + demoBudgets}
	observed := options
	observed.Mode, observed.Controllers = config.Observe, true
	n := lab.Start(r, observed)
	n.Namespace = n.NewNamespace("shop")
	n.InstallPlugin()

	say("In place of kubectl rollout status, wait shows how far each pod has come. This image comes from a slow registry.")
	deploySlowly(n)
	show(r, n, "kubectl crilens wait -n shop deploy/catalog")

	say("Creating pods. One is healthy; the others meet a postStart hook that never returns, a registry that stops\n" +
		"half-way through a layer, and a CNI plugin that waits for a lock.")
	image := n.Registry.Add("shop/search", oci.ImageConfig{}, n.Busybox, registry.RandomLayer(24<<20))
	image.StallAfter(12 << 20)
	n.RunPod("healthy")
	cart, search := n.Create(n.Pod("cart", lab.PostStart(lab.Exec("sleep", "9999")))), n.Create(n.Pod("search", lab.Image(image.Ref)))
	n.WaitStalled(image)
	n.WaitPodEvent(cart, "StepOverBudget")
	cni := n.HangCNI(nil, lab.CNIHang{Lock: true})
	n.Deploy(n.Pod("web"), 3)

	say("Waiting for the budgets to run out, which the demo has shortened to\n" + demoBudgets + ".")
	n.WaitPodEvent(search, "StepOverBudget")
	n.Eventually("five pods have the condition PodStuck", func() error {
		if conditions := n.Kubectl("get", "pods", "-o", "jsonpath={..conditions[*].type}"); strings.Count(conditions, "PodStuck") < 5 {
			return errors.New(conditions)
		}
		return nil
	})

	say("This is all that Kubernetes itself has to say:")
	show(r, n, "kubectl -n shop get pods")
	say("The plugin says why, with nothing but a kubeconfig:")
	show(r, n, "kubectl crilens status -n shop")
	show(r, n, "kubectl crilens explain -n shop deploy/web")
	say("The cause is also in each pod's events and in its condition PodStuck:")
	show(r, n, "kubectl -n shop events --for pod/cart --types Warning")

	say("Releasing the lock and letting the registry go on.")
	cni.Lift()
	image.Lift()
	n.Kubectl("rollout", "status", "deployment/web")
	n.WaitRunning(search)
	show(r, n, "kubectl -n shop get pods")

	say("Adding a node with crilens as a proxy between the kubelet and the runtime. There it times every call,\n" +
		"and can cut one that hangs. The same fault again, as root on that node sees it:")
	proxied := n.AddNode(options)
	api := proxied.Pod("api")
	cni = proxied.HangCNI(api, lab.CNIHang{Lock: true})
	proxied.WaitPodEvent(proxied.Create(api), "StepOverBudget")
	show(r, proxied, "crilens status")
	show(r, proxied, "crilens explain shop/api")
	say("Releasing the lock.")
	cni.Lift()
	show(r, n, "kubectl crilens wait -n shop api")
	say("Each node has recorded where the time of its starts went:")
	show(r, n, "crilens starts")
	say("Ending the cluster. To look around on a node yourself: make lab")
}

// deploySlowly makes the Deployment catalog, whose image takes 16 s to pull.
func deploySlowly(n *lab.Node) {
	image := n.Registry.Add("shop/catalog", oci.ImageConfig{}, n.Busybox, registry.RandomLayer(48<<20))
	image.Throttle(3 << 20)
	n.Deploy(n.Pod("catalog", lab.Image(image.Ref)), 2)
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

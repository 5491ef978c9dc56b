package integration

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/plugin"
)

// chainDir has the same path on the node and in each pod of a chain, the CSI driver's included.
const chainDir = fault.Dir + "/chains"

// A drawnChain is a pod whose wait leads, over two to four hops, to a last party. Each party is a script of its own name,
// on the node or in a pod, and has bystanders: a job in the background, and for a lock another waiter.
type drawnChain struct {
	n          *lab.Node
	random     *rand.Rand
	name, plan string
	parties    int
	pod        *corev1.Pod
	// last is in the text of the hop that names the last party.
	last string
}

func installParties(n *lab.Node) {
	n.Mkdir(chainDir + "/bin")
	n.Run("cp", "-L", fault.UnixClient, fault.UnixServer, fault.Flock, chainDir+"/bin")
}

func mountChains(pod *corev1.Pod) {
	lab.Env("PATH", "/bin:"+chainDir+"/bin")(pod)
	lab.HostPath("chains", chainDir)(pod)
	pod.Spec.Containers[0].VolumeMounts[len(pod.Spec.Containers[0].VolumeMounts)-1].MountPath = chainDir
	for i := range pod.Spec.InitContainers {
		pod.Spec.InitContainers[i].VolumeMounts, pod.Spec.InitContainers[i].Env = pod.Spec.Containers[0].VolumeMounts, pod.Spec.Containers[0].Env
	}
}

// script writes a party, and returns its path.
func (c *drawnChain) script(role, body string) string {
	c.parties++
	file := fmt.Sprintf("%s/%s-%s%d", chainDir, c.name, role, c.parties)
	c.n.WriteFile(file, fmt.Sprintf("#!/bin/sh\nPATH=$PATH:%s/bin\nbystander 8<&- 9<&- &\n%s\ntrue\n", chainDir, body))
	if err := os.Chmod(c.n.Machine.Path(file), 0o755); err != nil {
		panic(err)
	}
	return file
}

// start runs a party on the node or in a pod, waits until it has made the file ready, and returns its address.
func (c *drawnChain) start(script, ready string) (address string) {
	if address = lab.NodeIP; c.random.IntN(3) > 0 {
		c.n.Spawn(script)
		c.plan = "(node) " + c.plan
	} else {
		pod := c.n.RunPod(path.Base(script), lab.Script(script), lab.Grace(0), mountChains)
		address, c.plan = pod.Status.PodIP, "(pod) "+c.plan
	}
	c.n.Eventually(ready+" is there", func() error {
		_, err := os.Stat(c.n.Machine.Path(ready))
		return err
	})
	return address
}

// link starts a party that runs wait, and returns a command that waits for that party over an edge of that kind.
func (c *drawnChain) link(kind, wait string) (command string) {
	at, port := fmt.Sprintf("%s/%s.%d", chainDir, c.name, c.parties), 20000+c.random.IntN(10000)
	c.plan = kind + " > " + c.plan
	switch ready := "touch " + at + ".ready\n"; kind {
	case "lock":
		script := c.script("p", fmt.Sprintf("exec 9>>%s\nflock 9\nbystander %[1]s 9<&- &\n%s%s", at, ready, wait))
		c.start(script, at+".ready")
		return "flock " + at + " true"
	case "pipe":
		script := c.script("p", fmt.Sprintf("mkfifo %s\nexec 8<>%[1]s\n%s%s", at, ready, wait))
		c.start(script, at+".ready")
		return "cat " + at
	case "tcp":
		script := c.script("p", wait)
		server := c.script("server", fmt.Sprintf("(until netstat -ltn | grep -q :%d; do sleep 0.1; done; %s) &\nnc -l -p %[1]d -e %[3]s", port, strings.TrimSpace(ready), script))
		address := c.start(server, at+".ready")
		return fmt.Sprintf("nc %s %d </dev/null", address, port)
	case "unix":
		script := c.script("p", wait)
		c.start(c.script("server", fmt.Sprintf("unix-server %s %s", at, script)), at)
		return "unix-client " + at
	}
	return c.script("p", wait)
}

func drawChain(n *lab.Node, seed uint64, number int, dead *lab.Fault) *drawnChain {
	c := &drawnChain{n: n, random: rand.New(rand.NewPCG(seed, uint64(number))), name: fmt.Sprint("c", number)}
	kinds := []string{"lock", "pipe", "tcp", "unix", "child"}
	// Under a name that begins like this, busybox runs the program that its first argument names.
	c.last = "busybox-" + c.name + " ("
	last := chainDir + "/bin/busybox-" + c.name
	n.Run("cp", chainDir+"/bin/nc", last)
	wait, end := last+" sleep 9999", []string{"sleeps", "is stopped", "is on a dead mount", "dials a dropped port"}[c.random.IntN(4)]
	switch c.plan = end; end {
	case "is stopped":
		wait = last + " sh -c 'kill -STOP $$'"
	case "is on a dead mount":
		c.last, c.plan = "deadfs", "lock > (node) "+c.plan
		at := fmt.Sprintf("%s/%s.mount", chainDir, c.name)
		n.Spawn("flock", at, "stat", dead.Path+"/"+c.name)
		n.Eventually("the lock is taken", func() error { return check(n.Try("flock", "-n", at, "true").Status != 0, "it is free") })
		wait = "flock " + at + " true"
	case "dials a dropped port":
		c.last, c.plan = ":"+strconv.Itoa(droppedPort), "lock > (node) "+c.plan
		at := fmt.Sprintf("%s/%s.dial", chainDir, c.name)
		n.Spawn("flock", at, "sh", "-c", fmt.Sprintf("while :; do %s/bin/nc %s %d; done", chainDir, lab.NodeIP, droppedPort))
		n.Eventually("the lock is taken", func() error { return check(n.Try("flock", "-n", at, "true").Status != 0, "it is free") })
		wait = "flock " + at + " true"
	}
	hops := 2 + c.random.IntN(3)
	if strings.HasPrefix(c.plan, "lock") {
		hops--
	}
	for range hops {
		wait = c.link(kinds[c.random.IntN(len(kinds))], wait)
	}

	first, root := c.script("first", wait), []string{"hook", "init container", "CNI plugin", "CSI driver"}[number%4]
	c.pod, c.plan = n.Pod(c.name, lab.Grace(0)), root+" > "+c.plan
	switch root {
	case "hook":
		lab.PostStart(lab.Exec(first))(c.pod)
		mountChains(c.pod)
	case "init container":
		lab.InitContainer("setup", first)(c.pod)
		mountChains(c.pod)
	case "CNI plugin":
		n.RunInCNI(c.pod, first)
	case "CSI driver":
		driver := n.NewCSIDriver(false).Run()
		volume := driver.NewVolume()
		driver.Break(plugin.DriverFault{Call: "NodeStageVolume", Object: volume.Handle, Child: []string{first}})
		volume.As("data")(c.pod)
	}
	n.Create(c.pod)
	return c
}

const droppedPort = 8477

var chainName = regexp.MustCompile(`\bc\d+\b`)

func check(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// TestDrawnChainsAreFollowedToTheirEnds plays CRILENS_CHAINS chains of the seed CRILENS_CHAINS_SEED.
func TestDrawnChainsAreFollowedToTheirEnds(t *testing.T) {
	t.Parallel()
	count, _ := strconv.Atoi(cmp.Or(os.Getenv("CRILENS_CHAINS"), "8"))
	seed, _ := strconv.ParseUint(cmp.Or(os.Getenv("CRILENS_CHAINS_SEED"), "1"), 10, 64)
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Kubelet: "maxPods: 250"})
	installParties(n)
	for _, program := range []string{"nc", "netstat", "busybox-bystander"} {
		n.CopyProgram(lab.Tool(t, "busybox")+"/busybox", chainDir+"/bin/"+program)
	}
	n.WriteFile(chainDir+"/bin/bystander", "#!/bin/sh\nflock ${1:-"+chainDir+"/bystanders} busybox-bystander sleep 9999\ntrue\n")
	n.Run("chmod", "+x", chainDir+"/bin/bystander")
	n.DropPort(droppedPort)
	dead := n.DeadMount()

	// The kubelet gives a call to a CSI driver up after two minutes.
	const atOnce = 12
	for first := 0; first < count; first += atOnce {
		var chains []*drawnChain
		for number := first; number < min(first+atOnce, count); number++ {
			chains = append(chains, drawChain(n, seed, number, dead))
		}
		for _, c := range chains {
			t.Run(c.name, func(t *testing.T) {
				t.Log(c.plan)
				cause := n.For(t).WaitExplain(c.pod, "a chain to "+c.last, func(e lab.Explanation) bool {
					for _, hop := range e.Cause.Chain {
						if strings.Contains(hop.Text, "bystander") || slices.ContainsFunc(chainName.FindAllString(hop.Text, -1), func(name string) bool { return name != c.name }) {
							t.Fatalf("a bystander is in %+v", e.Cause.Chain)
						}
					}
					return slices.ContainsFunc(e.Cause.Chain, func(hop lab.Hop) bool { return strings.Contains(hop.Text, c.last) })
				}).Cause
				if t.Log(cause.Code, cause.Summary); strings.Contains(cause.Summary, chainDir) {
					t.Error("the pod's users would read a path of the node")
				}
			})
		}
	}
}

func TestPodsWhoseWaitsEndInOnePartyAreOneFault(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets})
	installParties(n)
	other := n.Pod("ledger", lab.Script("cd "+chainDir+"; exec 8>one 9>two; flock 8; flock 9; echo waiting for payday; kill -STOP $$$$"), mountChains)
	other.Namespace, other.Spec.Containers[0].Command = n.NewNamespace("payroll"), []string{"sh", "-c", `sh -c "$0"; true`, other.Spec.Containers[0].Command[2]}
	n.WaitRunning(n.Create(other))
	n.Eventually("the locks are taken", func() error { return check(n.Try("flock", "-n", chainDir+"/two", "true").Status != 0, "one is free") })

	inCNI := n.Pod("cni")
	n.RunInCNI(inCNI, "flock", chainDir+"/one", "true")
	pods := []*corev1.Pod{
		n.Create(inCNI),
		n.Create(n.Pod("hook", lab.PostStart(lab.Exec("flock", chainDir+"/two", "true")), mountChains)),
		n.Create(n.Pod("init", lab.InitContainer("setup", "flock", chainDir+"/one", "true"), mountChains)),
	}
	both := "flock " + chainDir + "/%s sh -c 'until [ -e " + chainDir + "/%s ]; do sleep 0.1; done; sleep 1; flock " + chainDir + "/%[2]s true'"
	deadlocked := n.Create(n.Pod("left", lab.InitContainer("setup", "sh", "-c", fmt.Sprintf(both, "a", "b")), mountChains))
	n.Create(n.Pod("right", lab.Script(fmt.Sprintf(both, "b", "a")), mountChains))

	for _, pod := range pods {
		event := n.WaitPodEvent(pod, "StepOverBudget", "is waiting for a file lock whose holder is in another pod and is stopped")
		if strings.Contains(event.Message, "ledger") || strings.Contains(event.Message, chainDir) {
			t.Errorf("the pod's users read: %s", event.Message)
		}
	}
	n.WaitNodeEvent("NodeStalled", "3 pods are held up in several steps")
	requireMentions(t, strings.Join(strings.Fields(n.Run("crilens", "explain", "--logs", n.Namespace+"/hook")), " "),
		"in pod "+other.Namespace+"/ledger", "container app: waiting for payday", "kill -CONT")
	n.WaitPodEvent(deadlocked, "StepOverBudget", "a deadlock")
}

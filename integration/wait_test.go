package integration

import (
	"fmt"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// The JSON of starts, as docs/history.md has it.
type startGroup struct {
	Name        string
	Count       int
	MeanSeconds float64
	Steps       map[string]float64
	Change      struct {
		Step    string
		Seconds float64
		Nodes   []string
	}
}

// inBothModes has the default budgets, and a tenant with the role view.
func inBothModes(t *testing.T) twoNodes {
	n := lab.Start(t, lab.Options{ParallelPulls: true, Controllers: true})
	c := twoNodes{n, n.AddNode(lab.Options{ParallelPulls: true, Mode: config.Observe}), t, n.NewUser("tenant"), n.NewUser("operator")}
	n.InstallPlugin()
	n.Kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=tenant")
	n.Kubectl("create", "clusterrolebinding", "operator", "--clusterrole=cluster-admin", "--user=operator")
	return c
}

// installReaders gives each node a pod of the chart that reads the node's history, and writes nothing.
func (c twoNodes) installReaders() {
	const dir = "/var/lib/image"
	for _, n := range []*lab.Node{c.Node, c.second} {
		n.Mkdir(dir)
		packImage(c.t, filepath.Join(n.Machine.Dir, dir), chartImage+":v1", n.Machine.Path(lab.CrilensProgram))
		n.Run("sh", "-c", `tar -C "$0" -c . | ctr -n k8s.io images import -`, dir)
	}
	c.LinkPrograms(lab.Tool(c.t, "helm"), "/usr/local/bin")
	c.Run("helm", "install", "crilens", deployPath(c.t, "chart"), "-n", "crilens", "--create-namespace", "--set", "mode=observe,image="+chartImage+
		":v1,config.history.maxSize=0,config.events.node=false,config.events.pod=false,config.events.podCondition=false,config.events.nodeCondition=false")
	c.Eventually("both of the chart's pods run", func() error {
		return check(strings.Count(c.Run("kubectl", "get", "pods", "-n", "crilens"), "Running") == 2, "not yet")
	})
}

// waiting starts the tenant's wait. The function that it returns waits until the output matches.
func (c twoNodes) waiting(name string, args ...string) (shows func(pattern string)) {
	log := "/var/log/lab/wait-" + name + ".log"
	if _, err := c.Machine.Spawn(log, nil, append([]string{"sh", "-c", `"$@"; echo "exit $?"`, "sh"}, c.command(c.tenant, append([]string{"wait"}, args...)...)...)...); err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(func() {
		fmt.Fprintf(c.t.Output(), "$ kubectl crilens wait %s\n%s\n", strings.Join(args, " "), c.ReadFile(log))
	})
	return func(pattern string) {
		c.t.Helper()
		c.Eventually(fmt.Sprintf("the wait for %s shows %q", name, pattern), func() error {
			text := strings.Join(strings.Fields(c.ReadFile(log)), " ")
			return check(regexp.MustCompile(pattern).MatchString(text), "%s", text)
		})
	}
}

// TestWaitAndTheMorningAfter is one story, since each part needs the cluster that the one before leaves.
func TestWaitAndTheMorningAfter(t *testing.T) {
	t.Parallel()
	c := inBothModes(t)
	c.Deploy(c.Pod("typo", lab.Image(absentImage)), 2)
	c.apply(everydayFault{target: "job/done", container: "command: ['true']"}.manifest(c))
	c.apply(everydayFault{target: "job/failing", container: "command: [sh, -c, 'exit 7']", spec: "backoffLimit: 0"}.manifest(c))
	typo, done, failing := c.waiting("typo", "deploy/typo", "--fail-fast"), c.waiting("done", "job/done"), c.waiting("failing", "job/failing")

	var watch, finish []func()
	gates := map[string]*lab.Gate{}
	for _, n := range []*lab.Node{c.Node, c.second} {
		image := n.StalledImage("big-" + n.Name)
		n.Deploy(n.Pod("pull-"+n.Name, lab.Image(image.Ref)), 1)
		volume := n.NewLocalVolume(2000)
		folders := n.InnermostFolders(volume.Path)
		held := n.HoldAt(lab.Kubelet, folders[len(folders)/2])
		n.Create(n.Pod("walk-"+n.Name, volume.WithFSGroup("data"), lab.Label("walks", n.Name)))
		gates[n.Name] = n.NewGate()
		n.Create(n.Pod("hook-"+n.Name, gates[n.Name].Mount, lab.PostStart(lab.Exec(gates[n.Name].Command()...))))
		pull, walk := c.waiting("pull-"+n.Name, "deploy/pull-"+n.Name), c.waiting("walk-"+n.Name, "-l", "walks="+n.Name)
		watch = append(watch, func() {
			pull(`in PullImage.* \d+%.*: .* MiB of .* MiB`)
			walk(`in VolumeSetup.* \d+%.*: the kubelet is applying fsGroup`)
			c.waitSays(c.tenant, []string{"explain", "hook-" + n.Name}, "in PostStartHook", "postStart hook of container app")
			c.waiting("hook-"+n.Name, "hook-"+n.Name, "--timeout=3s")(`pod/hook-\S+ is not ready.* in PostStartHook.*postStart hook of container app.*error: timed out after 3s exit 1$`)
		})
		finish = append(finish, func() {
			image.Lift()
			held.Lift()
			pull(`has 1 of 1 pod Ready.* exit 0$`)
			walk(`has 1 of 1 pod Ready.* exit 0$`)
			c.Kubectl("rollout", "status", "deploy/pull-"+n.Name, "--watch=false")
		})
	}
	for _, f := range watch {
		f()
	}
	typo(`pull-failed.*error: waiting will not mend pull-failed exit 1$`)
	done(`job/done is complete.* exit 0$`)
	failing(`exited with 7.*error: job/failing has given up exit 1$`)
	c.Kill(lab.APIServer)
	c.Start(lab.APIServer)
	c.Eventually("the API server is back", func() error { return check(c.Try(c.command(c.tenant, "status")...).Status == 0, "it is not") })
	for _, f := range finish {
		f()
	}
	if goals := pluginJSON[struct{ Goals []struct{ Reached bool } }](c, c.tenant, "wait", "deploy/pull-lab").Goals; len(goals) != 1 || !goals[0].Reached {
		t.Errorf("the goals are %+v", goals)
	}
	if got := c.Try(c.command(c.tenant, "wait", "deploy/absent")...); got.Status != 1 || !strings.Contains(got.Stderr, `no deployment "absent"`) {
		t.Errorf("for a workload that does not exist: %+v", got)
	}
	c.theMorningAfter(gates)
}

func (c twoNodes) theMorningAfter(gates map[string]*lab.Gate) {
	c.installReaders()
	for _, n := range []*lab.Node{c.Node, c.second} {
		pod := n.Get(n.Pod("hook-" + n.Name))
		n.WaitPodEvent(pod, "StepOverBudget", "hook-hung")
		gates[n.Name].Open()
		n.WaitPodEvent(pod, "StepFinished")
		n.ForceDelete(pod)
		c.waiting("gone-"+n.Name, pod.Name, "--for=deleted")(`is gone exit 0$`)
		c.waitSays(c.tenant, []string{"explain", pod.Name}, "is gone", "hook-hung", "events still hold")
		c.waitSays(c.admin, []string{"explain", pod.Name}, "hook-hung", "PostStartHook app")
	}
	for _, user := range []string{c.tenant, c.admin} {
		c.waitSays(user, []string{"history"}, "lab "+c.Namespace+"/hook-lab PostStartHook", "lab-2 "+c.Namespace+"/hook-lab-2 PostStartHook", "hook-hung")
		requireMentions(c.t, c.Run(c.command(user, "report", "hook-lab-2", "--file=-")...), "hook-hung")
	}
	c.text(c.admin, "starts")
	groups := pluginJSON[struct{ Groups []startGroup }](c, c.admin, "starts").Groups
	for name, slow := range map[string]string{"Deployment/pull-lab": "PullImage", "Deployment/pull-lab-2": "PullImage", "Pod/walk-lab": "VolumeSetup", "Pod/walk-lab-2": "VolumeSetup"} {
		if !slices.ContainsFunc(groups, func(g startGroup) bool { return g.Name == c.Namespace+"/"+name && g.Count == 1 && g.Steps[slow] > 5 }) {
			c.t.Errorf("no start of %s spent its time in %s: %+v", name, slow, groups)
		}
	}
	requireMentions(c.t, c.Try(c.command(c.tenant, "starts")...).Stderr, "the right to list and exec")
	c.second.Kill(lab.Kubelet)
	c.waitSays(c.admin, []string{"starts"}, "no answer from 1 node: lab-2", "pull-lab")
}

func TestLongPlantedDelaysAreFound(t *testing.T) {
	const planted = 20 * time.Second
	c := inBothModes(t)
	c.installReaders()
	steps := map[string]string{"cni": "RunPodSandbox", "registry": "PullImage", "init": "InitContainer", "probe": "Readiness", "control": ""}
	// round starts a pod for each step on each node, and returns how long each took by the API server.
	round := func(delay time.Duration) map[string]float64 {
		seconds, took := fmt.Sprint(delay.Seconds()), map[string]float64{}
		var pods []*corev1.Pod
		for _, n := range []*lab.Node{c.Node, c.second} {
			image := n.NewImage(n.Name+"-"+seconds, registry.RandomLayer(20<<20))
			if delay > 0 {
				image.Throttle(1 << 20)
			}
			cni, probe := n.Pod("cni-"+n.Name), n.Pod("probe-"+n.Name, lab.Script("trap exit TERM; sleep "+seconds+"; touch /dev/shm/up; sleep 999 & wait"), lab.ReadinessProbe("test", "-e", "/dev/shm/up"))
			defer n.RunInCNI(cni, "sleep", seconds).Lift()
			for _, pod := range []*corev1.Pod{
				cni, probe, n.Pod("registry-"+n.Name, lab.Image(image.Ref)), n.Pod("init-"+n.Name, lab.InitContainer("setup", "sleep", seconds)), n.Pod("control-" + n.Name),
			} {
				pods = append(pods, n.Create(pod))
				time.Sleep(time.Second)
			}
		}
		c.Kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=80s")
		for _, pod := range pods {
			for _, condition := range c.Get(pod).Status.Conditions {
				if condition.Type == corev1.PodReady {
					took[pod.Name] = condition.LastTransitionTime.Sub(pod.CreationTimestamp.Time).Seconds()
				}
			}
		}
		c.Kubectl("delete", "pods", "--all", "--grace-period=1")
		return took
	}
	first := time.Now()
	round(0)
	time.Sleep(time.Until(first.Add(50 * time.Second)))
	second := time.Now()
	took := round(planted)
	args := []string{"starts", "--since", second.Format(time.RFC3339), "--compare", "51s"}
	c.text(c.admin, args...)
	groups := pluginJSON[struct{ Groups []startGroup }](c, c.admin, args...).Groups
	if len(groups) != len(took) {
		t.Errorf("there are %d groups", len(groups))
	}
	for _, g := range groups {
		name := g.Name[strings.LastIndexByte(g.Name, '/')+1:]
		kind, node, _ := strings.Cut(name, "-")
		t.Logf("%s: %+v; the steps add up to %.1f s of %.0f s", name, g.Change, g.MeanSeconds, took[name])
		// The API server's times are whole seconds.
		if math.Abs(g.MeanSeconds-took[name]) > 1.5 {
			t.Errorf("%s: the steps do not add up: %v", name, g.Steps)
		}
		if kind == "control" && math.Abs(g.Change.Seconds) > planted.Seconds()/10 ||
			kind != "control" && (g.Change.Step != steps[kind] || math.Abs(g.Change.Seconds/planted.Seconds()-1) > 0.1 || !slices.Equal(g.Change.Nodes, []string{node})) {
			t.Errorf("%s: want %s in %q: %v", name, planted, steps[kind], g.Steps)
		}
	}
}

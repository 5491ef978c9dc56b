package integration

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"text/tabwriter"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	// truthBudget is for the waits and postStart hooks of all pods, where a wrong guess at the step would show, and for
	// the call that a pod's fault holds up. The other calls get a minute, as their time goes by the machine's load.
	truthBudget = 15 * time.Second

	// These hold for all modes together. Starts take most of the CPU, so a slow machine gets new pods more slowly.
	mostStarting  = 8
	betweenStarts = 800 * time.Millisecond
	// mostPresent stays below the kubelet's limit of 110 pods.
	mostPresent = 70
)

// startPace lets pods start no faster than the machine keeps up with.
type startPace struct {
	starting chan struct{}
	turns    <-chan time.Time
}

// begin waits for a pod's turn. The function tells that the pod has started or got stuck.
func (p startPace) begin() (started func()) {
	p.starting <- struct{}{}
	<-p.turns
	return sync.OnceFunc(func() { <-p.starting })
}

func truthConfig() string {
	text := fmt.Sprintf(`budgets: {defaultCall: 1m, RunPodSandbox: 1m, PullImage: 1m, StopContainer: 1m, PostStartHook: %[1]s,
  VolumeSetup: %[1]s, VolumeTeardown: %[1]s, PullQueue: %[1]s, InitContainer: %[1]s, KubeletWait: %[1]s}
overrides:
`, truthBudget)
	steps := map[string]bool{"": true}
	for _, fault := range podFaults {
		if !steps[fault.step] {
			steps[fault.step] = true
			text += fmt.Sprintf("  - {match: {labels: {held: %[1]s}}, budgets: {%[1]s: %s}}\n", fault.step, truthBudget)
		}
	}
	return text
}

// TestTruthOfDrawnPods draws CRILENS_TRUTH_PODS pods from CRILENS_TRUTH_SEED, each with at most one fault, and requires
// that nothing false is said of any.
func TestTruthOfDrawnPods(t *testing.T) {
	t.Parallel()
	seed, seedErr := strconv.ParseUint(cmp.Or(os.Getenv("CRILENS_TRUTH_SEED"), "1"), 10, 64)
	count, countErr := strconv.ParseUint(cmp.Or(os.Getenv("CRILENS_TRUTH_PODS"), "20"), 10, 16)
	if err := cmp.Or(seedErr, countErr); err != nil {
		t.Fatal(err)
	}
	pods, pace := drawPods(seed, int(count)), startPace{make(chan struct{}, mostStarting), time.Tick(betweenStarts)}
	modes := map[string]lab.Options{"proxy": {}, "observe": {Mode: config.Observe}}
	// A snapshot infers the steps as observe mode does, so it is played only when pods are asked for.
	if os.Getenv("CRILENS_TRUTH_PODS") != "" {
		modes["snapshot"] = lab.Options{WithoutCrilens: true}
	}
	for mode, options := range modes {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			// One pod's stalled pull must not hold up another's.
			options.Config, options.ParallelPulls, options.MaxConcurrentDownloads = truthConfig(), true, mostPresent
			n := lab.Start(t, options)
			played, claims := playPods(t, n, pods, pace)

			outputs := []outputKind{inStatus, inExplain}
			if n.Source() != "snapshot" {
				claims.readEvents(n)
				claims.readHistory(t, n)
				outputs = append(outputs, inEvent, inCondition, inHistory)
			}
			named := judgePods(t, fmt.Sprintf("%s, seed %d", mode, seed), played, claims)
			// Silence is never wrong. A few pods that -run has picked may all be healthy.
			for _, output := range outputs {
				if len(played) >= 20 && !named[output] {
					t.Errorf("no fault at all was named in %s", output)
				}
			}
		})
	}
}

// playPods plays each pod in a subtest, and returns those that went as planned.
func playPods(t *testing.T, n *lab.Node, pods []drawnPod, pace startPace) ([]*playedPod, *claimLog) {
	claims := &claimLog{}
	ctx, stop := context.WithCancel(t.Context())
	var listeners, players sync.WaitGroup
	for _, listen := range []func(context.Context, *lab.Node) error{claims.pollStatus, claims.watchConditions} {
		listeners.Go(func() {
			if err := listen(ctx, n); err != nil && ctx.Err() == nil {
				t.Error(err)
			}
		})
	}
	played, present := make([]*playedPod, len(pods)), make(chan struct{}, mostPresent)
	for i, drawn := range pods {
		present <- struct{}{}
		// The next pod waits until this one has had its turn, or -run has left it out.
		turn, next := context.WithCancel(ctx)
		players.Go(func() {
			defer func() { next(); <-present }()
			t.Run(drawn.name, func(t *testing.T) {
				started := pace.begin()
				defer started()
				next()
				t.Cleanup(func() {
					if t.Failed() {
						t.Log(drawn)
					}
				})
				played[i] = playPod(t, n.For(t), drawn, claims, started)
			})
		})
		<-turn.Done()
	}
	players.Wait()
	time.Sleep(2 * time.Second) // a warning waits up to 1.2 s for its cause
	stop()
	listeners.Wait()
	return slices.DeleteFunc(played, func(p *playedPod) bool { return p == nil }), claims
}

// playPod takes a pod from its creation until it is gone.
func playPod(t *testing.T, n *lab.Node, drawn drawnPod, claims *claimLog, started func()) *playedPod {
	p := &playedPod{drawnPod: drawn, pod: drawn.spec(n)}
	var armed armedFault
	if p.fault != nil {
		lab.Label("held", p.fault.step)(p.pod)
		armed = p.fault.arm(n, p.pod, containerNamed(p.pod, p.target.name))
	}
	p.created = time.Now()
	// The fault keeps pointers into the spec, which Create would overwrite.
	p.pod = n.Create(p.pod.DeepCopy())

	if p.fault == nil || p.fault.inDeletion {
		n.WaitRunning(p.pod)
		p.running = time.Now()
		started()
		if p.fault == nil {
			time.Sleep(truthBudget + 2*time.Second) // a step that is wrongly thought to go on passes its budget
		} else {
			time.Sleep(time.Second) // the containers set their traps
		}
		if armed.beforeDeletion != nil {
			armed.beforeDeletion()
		}
		p.deleted = time.Now()
		n.Delete(p.pod)
	}
	if p.fault != nil {
		armed.waitStruck()
		p.struck = time.Now()
		started()
		time.Sleep(p.lasts())
		asked := time.Now()
		answer := n.Explain(p.pod)
		p.lifted = time.Now()
		claims.addReport(inExplain, asked, p.lifted, answer.PodReport)
		if answer.Cause.Code == p.fault.cause {
			n.Record(p.pod, p.fault.cause)
		}

		// The short grace period makes room for the next pod. It also cuts hooks short, so nothing is judged from here on.
		err := n.Client.CoreV1().Pods(n.Namespace).Delete(t.Context(), p.name, *metav1.NewDeleteOptions(1))
		if err != nil && !apierrors.IsNotFound(err) {
			t.Fatal(err)
		}
		if armed.lift != nil {
			armed.lift()
		}
		return p
	}
	n.WaitGone(p.pod)
	return p
}

func containerNamed(pod *corev1.Pod, name string) *corev1.Container {
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		if i := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == name }); i >= 0 {
			return &containers[i]
		}
	}
	return nil
}

// judgePods fails the test for each pod of which something false was said, and logs the counts. It returns the outputs
// in which a fault was named.
func judgePods(t *testing.T, run string, played []*playedPod, claims *claimLog) (named map[outputKind]bool) {
	named = map[outputKind]bool{}
	counts := map[string]map[truthVerdict]int{}
	count := func(row string, verdict truthVerdict) {
		if counts[row] == nil {
			counts[row] = map[truthVerdict]int{}
		}
		counts[row][verdict]++
	}
	for _, p := range played {
		verdict, wrong := saidUnknown, map[string]string{}
		for _, c := range claims.of(p.pod) {
			// The history is judged to the end of each step that began under the fault.
			if !p.lifted.IsZero() && (c.from.After(p.lifted) || c.output != inHistory && c.until.After(p.lifted)) {
				continue
			}
			worth := p.judge(c)
			verdict = max(verdict, worth)
			named[c.output] = named[c.output] || worth == saidCause
			if key := fmt.Sprint(c.output, c.code, c.blames(p.containers)); worth == saidWrong && wrong[key] == "" {
				wrong[key] = fmt.Sprintf("%s, from %s to %s, in %s %s: %s: %s", c.output, p.age(c.from), p.age(c.until), c.step, c.container, c.code, c.summary)
			}
		}
		if verdict == saidWrong {
			t.Errorf("%s, %s\nrunning at %s, deleted at %s, fault struck at %s; wrong in:\n%s", run, p.drawnPod,
				p.age(p.running), p.age(p.deleted), p.age(p.struck), strings.Join(slices.Sorted(maps.Values(wrong)), "\n"))
		}
		if p.fault == nil {
			count(healthyRow, verdict)
		} else {
			count(p.fault.name, verdict)
			count(faultyRow, verdict)
		}
	}
	t.Logf("%s:\n%s", run, verdictTable(counts))
	return named
}

// age counts from the pod's creation.
func (p *playedPod) age(at time.Time) string {
	if at.IsZero() {
		return "no time"
	}
	return at.Sub(p.created).Round(100 * time.Millisecond).String()
}

const healthyRow, faultyRow = "healthy pods", "pods with a fault"

func verdictTable(counts map[string]map[truthVerdict]int) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\tpods\tnamed\tshallower\tunknown\twrong")
	row := func(label, name string) {
		c := counts[name]
		unknown := c[saidUnknown] + c[saidPassing] + c[saidOverload]
		if pods := unknown + c[saidCause] + c[saidShallower] + c[saidWrong]; name == healthyRow {
			fmt.Fprintf(table, "%s\t%d\t-\t-\t-\t%d\n", label, pods, c[saidWrong])
		} else if pods > 0 {
			fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\n", label, pods, c[saidCause], c[saidShallower], unknown, c[saidWrong])
		}
	}
	row(healthyRow, healthyRow)
	row(faultyRow, faultyRow)
	for _, fault := range podFaults {
		row("  "+fault.name, fault.name)
	}
	_ = table.Flush() // a strings.Builder takes all
	return text.String()
}

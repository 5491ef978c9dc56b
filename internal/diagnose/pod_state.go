package diagnose

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// proveInitRunning explains a pod that waits for one of its own init containers.
func proveInitRunning(s evidence.Snapshot) (Cause, bool) {
	c, ok := s.InRuntime().Latest(s.Container)
	if s.Step != step.InitContainer || !ok || c.State != evidence.Running {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("init container %s has not exited", s.Container),
		Advice:   "see what it waits for",
		Command:  kubectl(s, "logs", s.Pod.Name, "-c", s.Container),
		Evidence: []Fact{{Text: fmt.Sprintf("the runtime has %s as running, and the later containers wait for it", s.Container)}},
	}
	if evidence.Sidecar(new(evidence.SpecOf(s.API, s.Container))) {
		cause.Summary = fmt.Sprintf("sidecar %s has not passed its startup probe", s.Container)
	}
	var path waitfor.Path
	if i := slices.IndexFunc(s.Host.Processes, func(p evidence.Process) bool { return p.Main && p.ContainerID == c.ID }); i >= 0 {
		path = pathFrom(s, s.Host.Processes[i])
	}
	cause.Summary += itsCondition(s, path)
	return cause.withOutput(s).ofWorkload(s, path), true
}

// sandboxPatience is more than the kubelet needs to notice a dead sandbox and act on it.
const sandboxPatience = 2500 * time.Millisecond

// proveSandboxNotRetried explains a pod whose sandbox is dead while the kubelet neither makes another nor fails the pod.
// Under restartPolicy Never it makes none once a container exists, even one that never ran.
func proveSandboxNotRetried(s evidence.Snapshot) (Cause, bool) {
	pod := s.InRuntime()
	if s.Step != step.KubeletWait || s.Deleting || s.API == nil || s.API.Status.Phase != corev1.PodPending ||
		s.Node.APIStale || !s.Node.ListedAnew() || len(pod.Sandboxes) == 0 || pod.Alive() || s.Age() < max(sandboxPatience, s.Granted) {
		return Cause{}, false
	}
	if syncing(s) {
		return Cause{}, false // it may be about to make one
	}
	never := s.API.Spec.RestartPolicy == corev1.RestartPolicyNever
	// A pod whose containers have all run is about to be marked finished, and one that may restart gets a new sandbox
	// unless the relay shows that the kubelet asks for none.
	allRan := !slices.ContainsFunc(s.API.Spec.Containers, func(spec corev1.Container) bool {
		c, ok := pod.Latest(spec.Name)
		return !ok || c.State == evidence.Created
	})
	if allRan && s.Age() < evidence.StatusLag || !never && (s.MayHide(step.RunPodSandbox) || s.Age() < evidence.StatusLag) {
		return Cause{}, false
	}

	cause := Cause{
		Summary:  "the pod's sandbox is dead and the kubelet is making no new one",
		Advice:   "delete the pod; its controller makes it anew, but a pod with none is lost, so save its manifest first",
		Command:  kubectl(s, "delete", "pod", s.Pod.Name, "--wait=false"),
		Evidence: []Fact{{Text: fmt.Sprintf("sandbox %.12s is not ready, and the API has the pod as Pending", pod.Sandboxes[len(pod.Sandboxes)-1].ID)}},
	}
	if never {
		cause.Summary += ", as its restartPolicy is Never"
		cause.Advice += "; with restartPolicy OnFailure the kubelet would have retried"
	}
	if s.LastError != "" {
		cause.Summary += "; the last error was: " + quoteForPod(s.LastError)
		cause.Evidence = append(cause.Evidence, attempts(s)...)
	}
	return cause, true
}

// finalizerControllers has those that remove Kubernetes' own finalizers of a pod.
var finalizerControllers = map[string]string{
	"foregroundDeletion": "the garbage collector", "orphan": "the garbage collector", "batch.kubernetes.io/job-tracking": "the Job controller",
}

// proveFinalizer explains a deleted pod that the kubelet is through with.
func proveFinalizer(s evidence.Snapshot) (Cause, bool) {
	if s.Step != step.KubeletWait || s.API == nil || s.Node.APIStale || !evidence.HeldByFinalizer(s.API) || s.InRuntime().Alive() ||
		slices.ContainsFunc(s.Volumes.Unreleased, func(v evidence.Volume) bool { return v.State == evidence.VolumeMounted }) {
		return Cause{}, false
	}
	held, advice := listOf("finalizer", s.API.Finalizers), "check the finalizer's controller, and remove the finalizer if that is gone for good"
	if controller := finalizerControllers[s.API.Finalizers[0]]; controller != "" {
		advice = "ask the cluster's operator why " + controller + " in kube-controller-manager does not remove it; a webhook may refuse the pod's update"
	}
	return Cause{
		Summary:  fmt.Sprintf("nothing of the pod is left on the node; it is held by %s", held),
		WaitsFor: "a finalizer",
		Advice:   advice + "; to see it",
		Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.metadata.finalizers}"),
		Evidence: []Fact{{Text: "the pod's grace period is over, and the runtime has no running sandbox or container of it"}},
	}, true
}

// proveStatusMismatch explains a pod of which the API server and the runtime tell different stories.
func proveStatusMismatch(s evidence.Snapshot) (Cause, bool) {
	cause, found := findMismatch(s)
	cause.adviseOperator(s, cause.OperatorAdvice, evidence.KubeletLog)
	return cause, found
}

func findMismatch(s evidence.Snapshot) (Cause, bool) {
	pod := s.InRuntime()
	if s.Step != step.KubeletWait || s.API == nil || s.Deleting || s.Node.APIStale || !s.Node.ListedAnew() {
		return Cause{}, false
	}
	// The kubelet writes no status in the middle of a sync. Where its calls are hidden, only its worker shows that it is in none.
	worker, seen := podWorker(s)
	if seen && !worker.Idle() || !seen && !s.NoCall() {
		return Cause{}, false
	}
	// Lag is ruled out by having watched the disagreement for long enough. If its start was missed, the age of a
	// container that the API does not show yet does as well.
	watched := s.Age() >= max(evidence.StatusLag, s.Granted)
	old := s.Granted < evidence.BackOff && len(pod.Containers) > 0 && s.Node.Now.Sub(pod.Containers[len(pod.Containers)-1].Created) >= evidence.StatusLag

	var running []string
	for _, spec := range s.API.Spec.Containers {
		if c, ok := pod.Latest(spec.Name); ok && c.State == evidence.Running {
			running = append(running, spec.Name)
		}
	}
	if evidence.Initializing(s.API) && len(running) > 0 && (watched || old) {
		return stillInInit(s, running), true
	}
	if s.Container != "" {
		return Cause{}, false // the kubelet is yet to start that one, and writes no status until it has
	}
	for _, spec := range s.Specs() {
		api := evidence.StatusOf(s.API, spec.Name).State
		c, _ := pod.Latest(spec.Name)
		switch {
		case c.State == evidence.Running && api.Running == nil && (watched || old && s.StartUnknown):
			return mismatch(fmt.Sprintf("container %s is %s", spec.Name, apiState(api)), "it is running"), true
		case api.Running != nil && c.State != evidence.Running && watched:
			return mismatch(fmt.Sprintf("container %s is running", spec.Name), "it is "+cmp.Or(string(c.State), "gone")), true
		}
	}
	return Cause{}, false
}

func stillInInit(s evidence.Snapshot, running []string) Cause {
	cause := mismatch("the pod is still in Init", listOf("container", running)+english.PluralWord(len(running), " is running", " are running"))
	for _, init := range s.API.Spec.InitContainers {
		if _, ok := s.InRuntime().Latest(init.Name); ok || evidence.StatusOf(s.API, init.Name).State.Terminated != nil {
			continue
		}
		text := "init container " + init.Name + cmp.Or(when(slices.Contains(s.Vanished, init.Name), " vanished from the runtime without the kubelet removing it"), " is gone from the runtime")
		cause.Summary += "; " + text
		cause.Evidence = append(cause.Evidence, Fact{Text: text})
		cause.OperatorAdvice = "delete the pod, or restart the kubelet; and stop whatever removes exited containers on this node"
		break
	}
	return cause
}

func mismatch(api, runtime string) Cause {
	return Cause{
		Summary:        fmt.Sprintf("the API says that %s, but the runtime says that %s", api, runtime),
		Advice:         "delete the pod so that it is made anew, or ask the node's operator to look at the kubelet",
		OperatorAdvice: "restarting the kubelet makes it look afresh",
		Evidence:       []Fact{{Text: "API server: " + api}, {Text: "runtime: " + runtime}},
	}
}

func apiState(state corev1.ContainerState) string {
	switch {
	case state.Terminated != nil:
		return "terminated"
	case state.Waiting != nil:
		return withDetail("waiting", state.Waiting.Reason)
	}
	return "not started"
}

func proveNotReady(s evidence.Snapshot) (Cause, bool) {
	if s.Step != "" || s.API == nil || s.Deleting || s.Node.APIStale || evidence.Condition(s.API, corev1.PodReady).Status != corev1.ConditionFalse {
		return Cause{}, false
	}
	var causes []Cause
	for _, c := range evidence.UnreadyContainers(s.API) {
		causes = append(causes, probeNotPassed(s, c))
	}
	if len(causes) == 0 {
		return gateNotPassed(s)
	}
	first := max(slices.IndexFunc(causes, func(c Cause) bool { return !c.Is(Benign) }), 0)
	cause := causes[first]
	for _, other := range slices.Delete(causes, first, first+1) {
		cause.Evidence = append(cause.Evidence, Fact{Text: other.Summary})
	}
	return cause, true
}

func probeNotPassed(s evidence.Snapshot, c evidence.ProbedContainer) Cause {
	p, started := c.Probe, c.Status.State.Running.StartedAt.Time
	// The API has this time only for all containers together.
	since := evidence.Condition(s.API, corev1.ContainersReady).LastTransitionTime.Time
	kind, tries := "readiness", p.SuccessThreshold
	if c.Starting {
		kind, tries = "startup", p.FailureThreshold
	}
	// A float cannot overflow, whatever the spec says.
	allowed := time.Duration(min(float64(p.InitialDelaySeconds)+float64(tries)*float64(p.PeriodSeconds)+float64(p.TimeoutSeconds), 1<<31)) * time.Second
	cause := Cause{
		Summary:  fmt.Sprintf("container %s is not passing its %s probe (%s)", c.Spec.Name, kind, probeTitle(c)),
		Advice:   "read the probe's result in the pod's Unhealthy events",
		Command:  podEvents(s),
		WaitsFor: "a " + kind + " probe", Container: c.Spec.Name, Since: slices.MaxFunc([]time.Time{since, started}, time.Time.Compare),
	}
	if ran := s.Node.Now.Sub(started); ran < allowed {
		cause.Traits = Benign
		cause.Summary = fmt.Sprintf("container %s has run for %s of the %s that its %s probe allows",
			c.Spec.Name, safetext.Duration(max(ran, 0)), safetext.Duration(allowed), kind)
		// A program may open its ports one by one, so this is no fault yet.
		listening := s.Node.Sockets[c.Status.ContainerID].Listening
		if c.Port != 0 && len(listening) > 0 && !slices.ContainsFunc(listening, func(a netip.AddrPort) bool { return a.Port() == c.Port }) {
			cause.Summary += fmt.Sprintf("; so far the pod listens on port %d, and not on the probe's port %d", listening[0].Port(), c.Port)
		}
		return cause
	}
	cause.Evidence = append(cause.Evidence, Fact{Text: fmt.Sprintf("the kubelet has container %s as running and not ready; it probes every %s and waits %s",
		c.Spec.Name, safetext.Duration(seconds(p.PeriodSeconds)), safetext.Duration(seconds(p.TimeoutSeconds)))})
	return withResult(s, cause, c, kind)
}

func seconds(n int32) time.Duration { return time.Duration(n) * time.Second }

// withResult adds why a probe fails, from the kernel's sockets or else from the kubelet's event.
func withResult(s evidence.Snapshot, cause Cause, c evidence.ProbedContainer, kind string) Cause {
	if sockets, seen := s.Node.Sockets[c.Status.ContainerID]; seen {
		return withSockets(s, cause, c, kind+"Probe", sockets)
	}
	for _, e := range slices.Backward(s.Events) {
		if e.Reason != "Unhealthy" || e.Container != c.Spec.Name || !strings.HasPrefix(strings.ToLower(e.Error), kind) {
			continue
		}
		if cause.Quotes = append(cause.Quotes, e.Quote); e.Fails {
			cause.Summary += ": " + e.Text
		}
		cause.Advice, cause.Command = "mend what the probe reports, or correct the probe; to see it", showSpec(s, c.Spec.Name, kind+"Probe")
		break
	}
	if ports := c.Spec.Ports; c.Port != 0 && len(ports) > 0 && !slices.ContainsFunc(ports, func(p corev1.ContainerPort) bool { return p.ContainerPort == int32(c.Port) }) {
		cause.Summary += fmt.Sprintf("; the container declares port %d", ports[0].ContainerPort)
	}
	return cause
}

func probeTitle(c evidence.ProbedContainer) string {
	kind := "TCP"
	switch p := c.Probe; {
	case p.Exec != nil:
		return strings.TrimSpace("exec " + safetext.Executable(p.Exec.Command))
	case p.HTTPGet != nil:
		kind = "HTTP"
	case p.GRPC != nil:
		kind = "gRPC"
	}
	if c.Port == 0 {
		return kind + ", on a named port that the container does not declare"
	}
	return fmt.Sprintf("%s, port %d", kind, c.Port)
}

// withSockets adds what the kernel shows of the probe's port.
func withSockets(s evidence.Snapshot, cause Cause, c evidence.ProbedContainer, field string, seen evidence.Sockets) Cause {
	const fewListeners = 8
	onPort := slices.DeleteFunc(slices.Clone(seen.Listening), func(a netip.AddrPort) bool { return a.Port() != c.Port })
	reachable := slices.ContainsFunc(onPort, func(a netip.AddrPort) bool {
		return a.Addr() == c.Target.Addr() || a.Addr().IsUnspecified() && (a.Addr().Is6() || c.Target.Addr().Is4())
	})
	var listeners []string
	for _, address := range slices.Concat(onPort, filter(seen.Listening, func(a netip.AddrPort) bool { return a.Port() != c.Port })) {
		listeners = append(listeners, address.String())
	}
	facts := []Fact{{Text: fmt.Sprintf("the probe goes to %s, and the pod listens on %s", c.Target, cmp.Or(safetext.Some(listeners, fewListeners), "no TCP port")), PID: seen.PID}}
	if !seen.SynSent.IsZero() {
		facts = append(facts, Fact{Text: fmt.Sprintf("a connection from the node to %s was in SYN_SENT %s ago", c.Target, safetext.Duration(s.Node.Now.Sub(seen.SynSent)))})
	}
	if seen.Untouched {
		facts = append(facts, Fact{Text: "the pod's network namespace has never accepted or refused a TCP connection"})
	}
	cause.Evidence = append(facts, cause.Evidence...)

	logs := kubectl(s, "logs", s.Pod.Name, "-c", c.Spec.Name)
	switch {
	case len(onPort) == 0:
		if cause.Summary += ": nothing listens on that port"; len(seen.Listening) > 0 {
			cause.Summary += fmt.Sprintf(", but port %d is open", seen.Listening[0].Port())
		}
		cause.Advice, cause.Command = "correct the probe's port, or see why the program does not listen", logs
	case !reachable:
		beyond := slices.ContainsFunc(onPort, func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() })
		cause.Summary += ": it listens only on " + cmp.Or(when(beyond, "another address than the probe's"), "localhost")
		cause.Advice, cause.Command = "have the program listen on all addresses, as the kubelet probes from outside the pod", showSpec(s, c.Spec.Name, field)
	case seen.Backlog > 1: // one may be a connection of this moment
		cause.Summary += fmt.Sprintf(": it listens, but leaves %d connections unaccepted", seen.Backlog)
		cause.Advice, cause.Command = "see what keeps the program busy", logs
	case !seen.SynSent.IsZero(), seen.Untouched && !c.Starting:
		cause.Summary += ": it listens, but the kubelet's connections do not get through"
		cause.Advice = "ask the node's operator to check the firewall and the route between the node and its pods"
		cause.OperatorAdvice = "check the route to the pod, and look for a firewall rule or network policy that drops the node's traffic to it"
		cause.Command = command("ip", "route", "get", c.Target.Addr().String()) + "; (nft list ruleset; iptables-save) 2>/dev/null | grep -iE 'drop|reject'"
	}
	return cause
}

func gateNotPassed(s evidence.Snapshot) (Cause, bool) {
	containers := evidence.Condition(s.API, corev1.ContainersReady)
	if containers.Status != corev1.ConditionTrue {
		return Cause{}, false
	}
	cause := Cause{
		Advice:   "see why the controller that owns the gate, such as a load balancer's, has not set its condition to True",
		Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.status.conditions}"),
		WaitsFor: "a readiness gate",
	}
	for _, gate := range s.API.Spec.ReadinessGates {
		condition := evidence.Condition(s.API, gate.ConditionType)
		if condition.Status == corev1.ConditionTrue {
			continue
		}
		text := fmt.Sprintf("readiness gate %s is %s", gate.ConditionType, cmp.Or(condition.Status, "not set"))
		if cause.Evidence = append(cause.Evidence, Fact{Text: text}); cause.Summary == "" {
			cause.Summary = "all containers are ready, but " + text
			cause.Since = slices.MaxFunc([]time.Time{containers.LastTransitionTime.Time, evidence.Condition(s.API, corev1.PodReady).LastTransitionTime.Time}, time.Time.Compare)
		}
	}
	return cause, cause.Summary != ""
}

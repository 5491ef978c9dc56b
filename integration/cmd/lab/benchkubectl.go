package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	crowdPods, crowdStuck, crowdNodes = 5000, 100, 50
	// maxTimeRatio is the target for the plugin's time against kubectl's. Its memory must be less.
	maxTimeRatio = 0.25
)

// benchKubectl compares "kubectl crilens status -A" with "kubectl get pods -A -o json". docs/kubectl.md has the method.
func benchKubectl(r *run, _ []string) {
	const rounds = 5
	n := lab.Start(r, lab.Options{WithoutCrilens: true})
	n.InstallPlugin()
	if err := storeCrowd(n); err != nil {
		r.Fatalf("storing the pods: %v", err)
	}
	sides := []struct {
		command, shows string
		times          int
		seconds, mib   []float64
	}{
		{command: "kubectl get pods -A -o json", shows: `"kind": "Pod"`, times: crowdPods},
		{command: "kubectl crilens status -A", shows: fmt.Sprintf("^%d pods stuck in all namespaces", crowdStuck), times: 1},
	}
	self, err := os.Executable()
	if err != nil {
		r.Fatalf("%v", err)
	}
	// The first round fills kubectl's discovery cache, and does not count.
	for round := range rounds + 1 {
		for i := range sides {
			side := &sides[i]
			result := n.Try("sh", "-c", `"$0" measure `+side.command+" >/run/output", self)
			var seconds, kib float64
			if _, err := fmt.Sscan(result.Stderr, &seconds, &kib); err != nil || result.Status != 0 {
				r.Fatalf("%s: %+v", side.command, result)
			}
			if shown := strings.TrimSpace(n.Try("grep", "-c", side.shows, "/run/output").Stdout); shown != fmt.Sprint(side.times) {
				r.Fatalf("%s shows %q %s times, not %d", side.command, side.shows, shown, side.times)
			}
			if round > 0 {
				side.seconds, side.mib = append(side.seconds, seconds), append(side.mib, kib/1024)
			}
		}
	}
	for _, side := range sides {
		slices.Sort(side.seconds)
		slices.Sort(side.mib)
		fmt.Printf("%-28s %6.2f s (%.2f to %.2f) %5.0f MiB\n", side.command, side.seconds[rounds/2], side.seconds[0], side.seconds[rounds-1], side.mib[rounds/2])
	}
	took, used := sides[1].seconds[rounds/2]/sides[0].seconds[rounds/2], sides[1].mib[rounds/2]/sides[0].mib[rounds/2]
	fmt.Printf("the plugin takes %.2fx the time (target: at most %.2fx) and %.2fx the memory (target: under 1x)\n", took, maxTimeRatio, used)
	if took > maxTimeRatio || used >= 1 {
		r.Errorf("missed a target")
	}
}

// measure runs a command, and prints its seconds and its peak resident KiB to stderr. It is a process of its own because
// Linux counts a parent's peak as that of the child too.
func measure(r *run, argv []string) {
	cmd, began := exec.Command(argv[0], argv[1:]...), time.Now()
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		r.Fatalf("%v", err)
	}
	r.Logf("%f %d", time.Since(began).Seconds(), cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)
}

// storeCrowd gives the API server nodes without kubelets, and pods with the status and an event that a kubelet would write.
func storeCrowd(n *lab.Node) error {
	const writers = 8
	ctx, api, now := context.Background(), n.Client.CoreV1(), metav1.Now()
	for i := range crowdNodes {
		if _, err := api.Nodes().Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("node-", i)}}, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	store := func(i int) error {
		workload := fmt.Sprint("app-", i/10)
		pod := n.Pod(fmt.Sprint(workload, "-", i), lab.Label("app", workload), lab.Env("REGION", "north"), lab.ReadinessProbe("true"),
			lab.Volume("cache", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}))
		pod.Spec.NodeName = fmt.Sprint("node-", i%crowdNodes)
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m")}
		pod, err := api.Pods(n.Namespace).Create(ctx, pod, metav1.CreateOptions{})
		if err != nil {
			return err
		}
		container := corev1.ContainerStatus{Name: lab.App, Image: lab.BusyboxImage, Ready: true}
		container.State.Running = &corev1.ContainerStateRunning{StartedAt: now}
		pod.Status.Phase, pod.Status.StartTime, pod.Status.ContainerStatuses = corev1.PodRunning, &now, []corev1.ContainerStatus{container}
		for _, kind := range []corev1.PodConditionType{corev1.PodScheduled, corev1.PodInitialized, corev1.ContainersReady, corev1.PodReady} {
			pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: now})
		}
		if i < crowdStuck {
			pod.Status.Phase, pod.Status.ContainerStatuses = corev1.PodPending, nil
			pod.Status.Conditions = append(pod.Status.Conditions[:2], corev1.PodCondition{
				Type: "PodStuck", Status: corev1.ConditionTrue, LastTransitionTime: now, Reason: "CNIHung",
				Message: "RunPodSandbox has run 30s (budget 30s): CNI plugin portmap (ADD) is waiting for a file lock (cni-hung)",
			})
		}
		if _, err := api.Pods(n.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{}); err != nil {
			return err
		}
		_, err = api.Events(n.Namespace).Create(ctx, &corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Name: pod.Name},
			InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID},
			Type:           corev1.EventTypeNormal, Reason: "Pulled", Message: "Container image already present on machine", LastTimestamp: now,
		}, metav1.CreateOptions{})
		return err
	}
	var writing sync.WaitGroup
	errs := make([]error, writers)
	for w := range writers {
		writing.Go(func() {
			for i := w; i < crowdPods && errs[w] == nil; i += writers {
				errs[w] = store(i)
			}
		})
	}
	writing.Wait()
	return errors.Join(errs...)
}

package integration

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/plugin"
)

// A driverPart has set its faults. then is for after the verdicts have come, and gets the first one's cause.
type driverPart struct {
	verdicts []verdict
	then     func(lab.Cause)
}

func TestDriversAreNamed(t *testing.T) {
	t.Parallel()
	node := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Controllers: true, Kubelet: "nodeStatusUpdateFrequency: 4s"})
	n := driverCase{node, t, node.Source() == "proxy"}
	csi, dra := n.NewCSIDriver(false).Run(), n.NewDRADriver().Run()
	// Devices come last, as the kubelet gives their calls up after 45 s.
	parts := []driverPart{n.attachedElsewhere(), n.hungVolumes(csi), n.missingDrivers(), n.stuckDevices(dra)}
	var all []verdict
	for _, part := range parts {
		all = append(all, part.verdicts...)
	}
	causes := n.expect(all...)
	for _, part := range slices.Backward(parts) {
		first := len(causes) - len(part.verdicts)
		part.then(causes[first])
		causes = causes[:first]
	}
}

type driverCase struct {
	*lab.Node
	t       *testing.T
	proxied bool
}

// verdict is what crilens should say of a pod.
type verdict struct {
	pod                 *corev1.Pod
	step, code, summary string
	evidence            []string
}

func (v verdict) check(status lab.Status) error {
	got, _ := status.Find(v.pod)
	lacks := func(part string) bool { return !strings.Contains(fmt.Sprint(got.Cause.Evidence), part) }
	if got.Step != v.step || got.Cause.Code != v.code || !strings.Contains(got.Cause.Summary, v.summary) || slices.ContainsFunc(v.evidence, lacks) {
		return fmt.Errorf("%s: want %s in %s, %q with %q; got %s: %+v", v.pod.Name, v.code, v.step, v.summary, v.evidence, got.Step, got.Cause)
	}
	return nil
}

// expect waits until one status of each view has all the verdicts and, with the proxy, the pods' events do. It returns the causes.
func (n driverCase) expect(verdicts ...verdict) (causes []lab.Cause) {
	n.t.Helper()
	var status lab.Status
	for _, view := range slices.Backward(n.Views()) {
		view.Eventually("the "+view.Source()+" has the causes", func() (err error) {
			time.Sleep(500 * time.Millisecond)
			status = view.Status()
			for _, v := range verdicts {
				err = errors.Join(err, v.check(status))
			}
			if err != nil {
				n.t.Logf("not yet: %.400v", err) // the calls time out, so the last answer may differ for that alone
			}
			return err
		})
		for _, v := range verdicts {
			view.Record(v.pod, v.code)
		}
	}
	for _, v := range verdicts {
		got, _ := status.Find(v.pod)
		causes = append(causes, got.Cause)
		n.t.Logf("%s, %.0fs into %s: %s", v.pod.Name, time.Since(got.Since).Seconds(), got.Step, got.Cause.Summary)
		if n.proxied {
			n.t.Log(n.WaitPodEvent(v.pod, "StepOverBudget", v.step, v.summary).Message)
			checkNoSecretsOfTheNode(n.t, n.PodEvents(v.pod))
		}
	}
	return causes
}

// commandShows runs a cause's command as printed.
func (n driverCase) commandShows(cause lab.Cause, parts ...string) {
	n.t.Helper()
	out := n.Run("sh", "-c", cause.Command)
	if slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(out, part) }) {
		n.t.Errorf("%s does not show %q:\n%s", cause.Command, parts, out)
	}
}

// muteClient is a command that waits on a server that never answers.
func (n driverCase) muteClient() (argv []string, server string) {
	listener, err := n.Machine.Listen(lab.NodeIP + ":0")
	if err != nil {
		n.t.Fatal(err)
	}
	n.t.Cleanup(func() { _ = listener.Close() })
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return []string{"nc", lab.NodeIP, port}, listener.Addr().String()
}

func (n driverCase) hungVolumes(csi *lab.Driver) driverPart {
	staged, published, reused := csi.NewVolume(), csi.NewVolume(), csi.NewVolume()
	leaving, left := n.Create(n.Pod("leaving", published.As("data"))), n.Create(n.Pod("left", reused.As("data")))
	n.WaitRunning(leaving)
	n.WaitRunning(left)
	child, server := n.muteClient()
	refused := csi.NewVolume()
	faults := []*lab.Fault{
		csi.Break(plugin.DriverFault{Call: "NodeStageVolume", Object: staged.Handle, Child: child}),
		csi.Break(plugin.DriverFault{Call: "NodeUnpublishVolume", Object: published.Handle}),
		csi.Break(plugin.DriverFault{Call: "NodeUnstageVolume", Object: reused.Handle}),
		csi.Break(plugin.DriverFault{Call: "NodeStageVolume", Object: refused.Handle, Error: "no such disk"}),
	}
	n.Delete(leaving)
	n.Delete(left)
	db := n.Create(n.Pod("db", staged.As("data")))
	// These two use the same driver, and wait for something else.
	secret := lab.Volume("tls", corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "tls"}})
	web, failing := n.Create(n.Pod("web", csi.NewVolume().As("data"), secret)), n.Create(n.Pod("failing", refused.As("data")))
	n.WaitGone(left)
	next := n.Create(n.Pod("next", reused.As("data")))

	hung := func(call string) string {
		return "CSI driver " + csi.Name + " has not answered " + call + " for volume data"
	}
	return driverPart{[]verdict{
		{db, "VolumeSetup", "csi-hung", hung("NodeStageVolume"), []string{"csi.(*csiDriverClient).NodeStageVolume", "pod " + n.Namespace + "/" + csi.Pod.Name, "its child nc (", server}},
		{leaving, "VolumeTeardown", "csi-hung", hung("NodeUnpublishVolume"), nil},
		{next, "VolumeSetup", "csi-hung", hung("NodeUnstageVolume"), nil},
		{web, "VolumeSetup", "volume-not-ready", "volume tls", nil},
		{failing, "VolumeSetup", "volume-not-ready", "volume data", nil},
	}, func(cause lab.Cause) {
		n.commandShows(cause, server)
		n.commandShows(n.Explain(leaving).Cause, "NodeUnpublishVolume "+published.Handle)
		if n.proxied {
			n.WaitNodeEvent("NodeStalled", "3 pods", csi.Name)
			if stalls := n.NodeEvents().Reason("NodeStalled").Mentioning(csi.Name); len(stalls) != 1 {
				n.t.Errorf("want one NodeStalled for the driver, got %s", stalls)
			}
			if blamed := slices.Concat(n.PodEvents(web), n.PodEvents(failing)).Mentioning("csi-hung"); len(blamed) > 0 {
				n.t.Errorf("pods that do not wait for the hung calls got %s", blamed)
			}
			if advice := n.Explain(leaving).Cause.Advice; strings.Contains(advice, server) {
				n.t.Errorf("the child of another call is blamed: %s", advice)
			}
		}
		for _, f := range faults {
			f.Lift()
		}
		n.WaitRunning(db)
		n.WaitRunning(next)
		n.WaitGone(leaving)
	}}
}

func (n driverCase) missingDrivers() driverPart {
	csi, dra := n.NewCSIDriver(false), n.NewDRADriver()
	disk, gpu := n.Create(n.Pod("no-csi", csi.NewVolume().As("data"))), dra.CreateWithDevice("no-dra")
	return driverPart{[]verdict{
		{disk, "VolumeSetup", "csi-driver-missing", "CSI driver " + csi.Name + " is not registered on this node", nil},
		{gpu, "KubeletWait", "device-not-prepared", "DRA driver " + dra.Name + " is not registered on this node", nil},
	}, func(cause lab.Cause) { n.commandShows(cause, "csi.example.com") }}
}

func (n driverCase) attachedElsewhere() driverPart {
	csi := n.NewCSIDriver(true).Run()
	volume := csi.NewVolume()
	other := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "other", Annotations: map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}}
	if _, err := n.Client.CoreV1().Nodes().Create(n.t.Context(), other, metav1.CreateOptions{}); err != nil {
		n.t.Fatal(err)
	}
	first := n.Pod("first", volume.As("data"))
	first.Spec.NodeName = other.Name
	n.Create(first)
	n.Eventually("the controller attaches the volume to the other node", func() error {
		attachments := n.Client.StorageV1().VolumeAttachments()
		list, err := attachments.List(n.t.Context(), metav1.ListOptions{})
		if err != nil || len(list.Items) == 0 {
			return errors.Join(err, errors.New("there is no VolumeAttachment"))
		}
		list.Items[0].Status.Attached = true
		_, err = attachments.UpdateStatus(n.t.Context(), &list.Items[0], metav1.UpdateOptions{})
		return err
	})
	second := n.Create(n.Pod("second", volume.As("data")))
	return driverPart{[]verdict{
		{second, "VolumeSetup", "volume-not-attached", "volume data (claim " + volume.Name + ") is not attached", nil},
	}, func(cause lab.Cause) {
		n.WaitPodEvent(second, "FailedAttachVolume", "Multi-Attach")
		n.commandShows(cause, volume.Name, " other ", " true ")
	}}
}

func (n driverCase) stuckDevices(dra *lab.Driver) driverPart {
	kept, refused := dra.CreateWithDevice("kept"), dra.CreateWithDevice("not-released")
	n.WaitRunning(kept)
	n.WaitRunning(refused)
	dra.Break(plugin.DriverFault{Call: "NodePrepareResources", Object: "not-prepared", Error: "the device is on fire"})
	faults := []*lab.Fault{
		dra.Break(plugin.DriverFault{Call: "NodePrepareResources", Object: "waiting"}),
		dra.Break(plugin.DriverFault{Call: "NodeUnprepareResources", Object: "kept"}),
		dra.Break(plugin.DriverFault{Call: "NodeUnprepareResources", Object: "not-released", Error: "the device is busy"}),
	}
	waiting, failing := dra.CreateWithDevice("waiting"), dra.CreateWithDevice("not-prepared")
	n.Delete(kept)
	n.Delete(refused)
	is := func(pod *corev1.Pod, what string) verdict {
		summary := fmt.Sprintf("DRA driver %s has not %s ResourceClaim %s", dra.Name, what, pod.Name)
		return verdict{pod, "KubeletWait", "device-not-prepared", summary, []string{"pod " + n.Namespace + "/" + dra.Pod.Name}}
	}
	return driverPart{[]verdict{
		is(waiting, "answered NodePrepareResources for"), is(kept, "answered NodeUnprepareResources for"), is(failing, "prepared"), is(refused, "released"),
	}, func(cause lab.Cause) {
		n.commandShows(cause, "NodePrepareResources waiting")
		for _, f := range faults {
			f.Lift()
		}
		n.WaitRunning(waiting)
		n.WaitGone(kept)
	}}
}

func TestStoppedAndDeadCSIDriver(t *testing.T) {
	t.Parallel()
	n := driverCase{lab.Shared(t), t, true}
	csi := n.NewCSIDriver(false).Run()
	pid := 0
	for _, p := range n.Processes() {
		if len(p.Argv) > 2 && p.Argv[0] == "/driver" && p.Argv[2] == csi.Name {
			pid = p.PID
		}
	}
	signal := func(s syscall.Signal) {
		if pid == 0 || n.SignalProcess(pid, s) != nil {
			t.Fatalf("cannot signal the driver, process %d", pid)
		}
	}
	signal(syscall.SIGSTOP)
	pod := n.Create(n.Pod("db", csi.NewVolume().As("data")))
	n.commandShows(n.expect(verdict{pod, "VolumeSetup", "csi-hung", "is stopped by a signal", nil})[0])
	n.WaitRunning(pod)

	signal(syscall.SIGKILL)
	n.Delete(pod)
	n.expect(verdict{pod, "VolumeTeardown", "csi-driver-missing", csi.Name + " is not running on this node", nil})
	n.ForceDelete(csi.Pod)
	csi.Run()
	n.WaitGone(pod)
}

// One driver ends its work when the kubelet gives the call up, and hangs anew. The other goes on, and refuses each retry.
func TestLongCSIHang(t *testing.T) {
	t.Parallel()
	n := driverCase{lab.Shared(t), t, true}
	csi := n.NewCSIDriver(false).Run()
	child, _ := n.muteClient()
	var verdicts []verdict
	for name, child := range map[string][]string{"anew": nil, "goes-on": child} {
		volume := csi.NewVolume()
		csi.Break(plugin.DriverFault{Call: "NodeStageVolume", Object: volume.Handle, Child: child})
		verdicts = append(verdicts, verdict{n.Create(n.Pod(name, volume.As("data"))), "VolumeSetup", "csi-hung", "NodeStageVolume", nil})
	}
	refused := csi.NewVolume()
	csi.Break(plugin.DriverFault{Call: "NodeStageVolume", Object: refused.Handle, Error: "no such disk"})
	bystander := verdict{n.Create(n.Pod("failing", refused.As("data"))), "VolumeSetup", "volume-not-ready", "volume data", nil}
	n.expect(append(verdicts, bystander)...)
	n.Throughout(145*time.Second, "the causes stay", func() error {
		time.Sleep(time.Second)
		status := n.Status()
		return errors.Join(verdicts[0].check(status), verdicts[1].check(status), bystander.check(status))
	})
	for _, v := range verdicts {
		n.WaitPodEvent(v.pod, "FailedMount", "DeadlineExceeded")
	}
	n.expect(verdicts...)
}

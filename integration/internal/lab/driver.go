package lab

import (
	"context"
	"encoding/json"
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/plugin"
)

// Driver is a CSI or DRA driver, which need not be running.
type Driver struct {
	Name string
	// Pod is set once it runs. It has a network namespace of its own.
	Pod *corev1.Pod

	kind string
	n    *Node
}

// NewCSIDriver declares a CSI driver. The lab has no attacher, so a test stands in for that.
func (n *Node) NewCSIDriver(attaches bool) *Driver {
	n.t.Helper()
	d := &Driver{Name: n.unique("disk") + ".csi.example.com", kind: "csi", n: n}
	_, err := n.Client.StorageV1().CSIDrivers().Create(context.Background(), &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: d.Name}, Spec: storagev1.CSIDriverSpec{AttachRequired: &attaches},
	}, metav1.CreateOptions{})
	n.check(err, "declaring a CSI driver")
	return d
}

// NewDRADriver names a DRA driver.
func (n *Node) NewDRADriver() *Driver {
	return &Driver{Name: n.unique("gpu") + ".dra.example.com", kind: "dra", n: n}
}

// Run starts the driver's pod, and waits until the kubelet has registered it.
func (d *Driver) Run() *Driver {
	n := d.n
	n.t.Helper()
	program, root := "/opt/lab/"+d.Name, n.Folders.KubeletRoot
	n.CopyProgram(build(n.t, "integration", "labdriver"), program)
	n.Mkdir(fault.Dir)
	pod := n.Pod(d.Name, HostPath("driver", program), HostPath("kubelet", root), HostPath("faults", fault.Dir), RestartPolicy(corev1.RestartPolicyNever))
	app := &pod.Spec.Containers[0]
	app.Command, app.SecurityContext = []string{"/driver", d.kind, d.Name, root}, &corev1.SecurityContext{Privileged: new(true)}
	app.VolumeMounts[1].MountPath, app.VolumeMounts[1].MountPropagation = root, new(corev1.MountPropagationBidirectional)
	app.VolumeMounts[2].MountPath = fault.Dir
	d.Pod = n.WaitRunning(n.Create(pod))
	n.Eventually(d.Name+" is registered", func() error {
		if log := d.Log(); !strings.Contains(log, "registered: true") {
			return errors.New(log)
		}
		return nil
	})
	return d
}

// Log has a line for each call that the driver got, with its volume or claim.
func (d *Driver) Log() string {
	log, _ := d.n.Client.CoreV1().Pods(d.Pod.Namespace).GetLogs(d.Pod.Name, &corev1.PodLogOptions{}).DoRaw(context.Background())
	return string(log)
}

// Break arms a fault.
func (d *Driver) Break(how plugin.DriverFault) *Fault {
	d.n.t.Helper()
	encoded, err := json.Marshal(how)
	d.n.check(err, "encoding a fault")
	f := d.n.fileFault(plugin.DriverFaultSuffix)
	d.n.WriteFile(f.file, string(encoded))
	return f
}

// CSIVolume is a ReadWriteOnce PersistentVolume with a bound claim of the same name.
type CSIVolume struct{ Name, Handle string }

// NewVolume makes a volume of the CSI driver.
func (d *Driver) NewVolume() CSIVolume { return d.NewVolumeFor(d.n.unique("handle-of-the-lab")) }

// NewVolumeFor is NewVolume with a given handle.
func (d *Driver) NewVolumeFor(handle string) CSIVolume {
	n := d.n
	n.t.Helper()
	v := CSIVolume{Name: n.unique("pv-of-the-lab"), Handle: handle}
	n.bindVolume(v.Name, corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: d.Name, VolumeHandle: v.Handle}})
	return v
}

// As mounts the volume at /NAME.
func (v CSIVolume) As(name string) PodOption {
	return Volume(name, corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: v.Name}})
}

// CreateWithDevice creates a pod with a ResourceClaim of the same name. It allocates a device of the DRA driver to
// that, as the scheduler would.
func (d *Driver) CreateWithDevice(name string) *corev1.Pod {
	n := d.n
	n.t.Helper()
	ctx, claims := context.Background(), n.Client.ResourceV1().ResourceClaims(n.Namespace)
	claim := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
	claim.Spec.Devices.Requests = []resourcev1.DeviceRequest{{Name: "gpu", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: "gpu"}}}
	claim, err := claims.Create(ctx, claim, metav1.CreateOptions{})
	n.check(err, "creating a resource claim")

	pod := n.Pod(name)
	pod.Spec.NodeName, pod.Spec.SchedulerName = "", "lab"
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimName: &name}}
	pod.Spec.Containers[0].Resources.Claims = []corev1.ResourceClaim{{Name: "gpu"}}
	n.Create(pod)

	claim.Status.Allocation = &resourcev1.AllocationResult{}
	claim.Status.Allocation.Devices.Results = []resourcev1.DeviceRequestAllocationResult{{Request: "gpu", Driver: d.Name, Pool: "lab", Device: name}}
	claim.Status.ReservedFor = []resourcev1.ResourceClaimConsumerReference{{Resource: "pods", Name: name, UID: pod.UID}}
	_, err = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{})
	n.check(err, "allocating a resource claim")
	binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: name}, Target: corev1.ObjectReference{Name: n.Name}}
	n.check(n.Client.CoreV1().Pods(n.Namespace).Bind(ctx, binding, metav1.CreateOptions{}), "binding a pod")
	return pod
}

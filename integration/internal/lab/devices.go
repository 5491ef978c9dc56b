package lab

import (
	"context"
	"fmt"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/plugin"
)

// DevicePlugin is a device plugin that runs in a pod.
type DevicePlugin struct {
	Resource string
	Pod      *corev1.Pod

	n     *Node
	hangs string
}

// StartDevicePlugin returns once the pod of a plugin for that resource runs.
func (n *Node) StartDevicePlugin(name string) *DevicePlugin {
	n.t.Helper()
	n.requirePrivate("a device plugin")
	d := &DevicePlugin{Resource: name, n: n, hangs: fault.Dir + "/" + n.unique("devices")}
	n.Mkdir(d.hangs)
	n.CopyProgram(build(n.t, "integration", "labdriver"), plugin.DevicePlugin)
	d.Pod = n.RunPod(n.unique("device-plugin"), Grace(0), func(pod *corev1.Pod) {
		for i, path := range []string{filepath.Dir(plugin.DevicePlugin), plugin.DeviceSockets, d.hangs} {
			HostPath(fmt.Sprint("host-", i), path)(pod)
			pod.Spec.Containers[0].VolumeMounts[i].MountPath = path
		}
		pod.Spec.Containers[0].Command = []string{plugin.DevicePlugin, name, d.hangs}
	})
	return d
}

// WaitOffered waits until the Node has the plugin's resource, which takes the kubelet up to ten seconds.
func (d *DevicePlugin) WaitOffered() {
	d.n.t.Helper()
	d.n.Eventually("the Node offers "+d.Resource, func() error {
		node, err := d.n.Client.CoreV1().Nodes().Get(context.Background(), d.n.Name, metav1.GetOptions{})
		if err == nil && node.Status.Allocatable.Name(corev1.ResourceName(d.Resource), resource.DecimalSI).IsZero() {
			err = fmt.Errorf("it has %v", node.Status.Allocatable)
		}
		return err
	})
}

// Device has a pod ask for one of the plugin's devices.
func (d *DevicePlugin) Device(pod *corev1.Pod) {
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceName(d.Resource): resource.MustParse("1")}
}

// Hang has the plugin leave a call unanswered: Allocate, GetPreferredAllocation or PreStartContainer.
func (d *DevicePlugin) Hang(call string) *Fault {
	d.n.t.Helper()
	d.n.WriteFile(d.hangs+"/"+call, "")
	return d.n.newFault(func() { d.n.Remove(d.hangs + "/" + call) })
}

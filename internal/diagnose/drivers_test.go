package diagnose

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// waitingForDisk is a pod whose volume is not there yet, on a node whose drivers are well.
func waitingForDisk() evidence.Snapshot {
	now, disk := time.Now(), evidence.CSIVolume{Driver: "disk", Handle: "vol-1"}
	began := now.Add(-time.Minute)
	return evidence.Snapshot{
		Subject: evidence.Subject{
			Pod: evidence.PodRef{Namespace: "shop", Name: "db", UID: "u1"}, API: &corev1.Pod{}, Step: step.VolumeSetup, Since: began,
			Claims: map[string]evidence.PersistentVolume{"data": {Name: "pv-1", CSI: disk}},
		},
		Volumes: evidence.Volumes{Began: began, Unready: []evidence.Volume{{Name: "data", Kind: evidence.ClaimVolume, State: evidence.VolumeAbsent, CSI: disk}}},
		Node: &evidence.Node{
			Now: now, Runtime: evidence.Runtime{Listed: now}, Drivers: evidence.Drivers{Registry: "/kubelet/plugins_registry"},
			Host: evidence.NodeHost{Waits: waitfor.Graph{
				{Key: processKey(812), Node: waitfor.Node{Name: "disk", PID: 812, Concurrent: true}, Edges: []waitfor.Edge{{To: processKey(813), Verb: waitfor.WaitsFor, Proof: waitfor.Kernel}}},
				{Key: processKey(813), Node: waitfor.Node{Name: "s3fs", PID: 813, Began: now.Add(-time.Hour)}},
			}},
			Plugins: []evidence.Plugin{
				{Kind: evidence.CSIDriver, Name: "disk", Socket: "/csi.sock", PID: 812, Pod: evidence.PodRef{Namespace: "kube-system", Name: "disk-x"}, Process: evidence.Process{PID: 812, Key: processKey(812)}},
				{Kind: evidence.DRADriver, Name: "gpu", PID: 900},
				{Kind: evidence.DRADriver, Name: "nic", PID: 901},
			},
		},
	}
}

func csiCall(method string, names ...string) []evidence.Goroutine {
	return []evidence.Goroutine{{Role: evidence.AsKubelet, Still: time.Minute, Frames: []evidence.Frame{
		{Function: "k8s.io/kubernetes/pkg/volume/csi.(*csiDriverClient)." + method, Names: []string{"disk", "vol-1", "u1"}, Arguments: names},
		{Function: "k8s.io/kubernetes/pkg/volume/util/operationexecutor.(*operationGenerator).GenerateMountVolumeFunc.func1"},
	}}}
}

func TestCausesOfDrivers(t *testing.T) {
	failing := func(s *evidence.Snapshot) {
		s.Quotes = []evidence.Quote{{Source: evidence.KubeletLog, Fails: true, Count: 1, Last: s.Node.Now}}
	}
	type snapshot = evidence.Snapshot
	calling := func(method string, names ...string) func(*snapshot) {
		return func(s *snapshot) { s.Node.Stacks.Kubelet = csiCall(method, names...) }
	}
	claiming := func(drivers ...string) func(*snapshot) {
		return func(s *snapshot) {
			s.Volumes.Unready = nil
			for _, driver := range drivers {
				s.Recorded = append(s.Recorded, evidence.DeviceClaim{Name: "c", Driver: driver})
			}
		}
	}
	working := func(function string, names ...string) func(*snapshot) {
		return func(s *snapshot) {
			s.Work = []evidence.Goroutine{{Role: evidence.AsKubelet, Pod: "u1", Still: time.Minute, Frames: []evidence.Frame{
				{Function: "k8s.io/kubernetes/pkg/kubelet/" + function, Arguments: names}, {Function: "k8s.io/kubernetes/pkg/kubelet.(*Kubelet).SyncPod"},
			}}}
		}
	}
	staging := calling("NodeStageVolume", "disk", "vol-1")
	deleted := func(s *snapshot) {
		s.Deleting, s.API, s.Volumes.Unready, s.Volumes.Unreleased = true, nil, nil, s.Volumes.Unready
	}
	unregistered := func(s *snapshot) { s.Node.Plugins = nil }
	for _, test := range []struct {
		name    string
		changes []func(*snapshot)
		code    Code // empty for none of the drivers' causes
		summary string
	}{
		{"no call", nil, "", ""},
		{"hung call", []func(*snapshot){staging}, "csi-hung", "CSI driver disk has not answered NodeStageVolume for volume data"},
		{"first call", []func(*snapshot){calling("nodeGetCapabilities", "disk")}, "csi-hung", "NodeGetCapabilities"},
		{"fresh call", []func(*snapshot){staging, func(s *snapshot) { s.Node.Stacks.Kubelet[0].Still = 0 }}, "", ""},
		{"another volume", []func(*snapshot){calling("NodeStageVolume", "disk", "vol-2")}, "", ""},
		{"another driver's handle", []func(*snapshot){calling("NodeStageVolume", "nfs", "vol-1")}, "", ""},
		{"statistics", []func(*snapshot){calling("NodeGetVolumeStats", "disk", "vol-1")}, "", ""},
		{"force-deleted", []func(*snapshot){calling("NodeUnpublishVolume", "disk", "vol-1", "u1"), deleted}, "csi-hung", "NodeUnpublishVolume"},
		{"another pod's unmount", []func(*snapshot){calling("NodeUnpublishVolume", "disk", "vol-1", "u2"), deleted}, "", ""},
		{"given up", []func(*snapshot){func(s *snapshot) {
			s.Node.Stacks.Plugins = []evidence.Goroutine{{Of: evidence.ProcessRef{PID: 812}, Still: time.Minute, Frames: []evidence.Frame{
				{Function: "main.stage", Arguments: []string{"vol-1"}}, {Function: "github.com/container-storage-interface/spec/lib/go/csi._Node_NodeStageVolume_Handler"},
			}}}
		}}, "csi-hung", "NodeStageVolume"},
		{"given up, and named by a stale slot of another call", []func(*snapshot){func(s *snapshot) {
			given := evidence.Frame{Function: "main.serve", Arguments: []string{"vol-1"}}
			for _, frames := range [][]evidence.Frame{
				{given, {Function: "csi._Node_NodeUnstageVolume_Handler"}}, {given, given, {Function: "csi._Node_NodeStageVolume_Handler"}},
			} {
				s.Node.Stacks.Plugins = append(s.Node.Stacks.Plugins, evidence.Goroutine{Of: evidence.ProcessRef{PID: 812}, Still: time.Minute, Frames: frames})
			}
		}}, "csi-hung", "NodeStageVolume"},
		{"stopped, with no stacks", []func(*snapshot){func(s *snapshot) { s.Node.Plugins[0].Process.Stopped, s.Node.Host.Waits = true, nil }}, "csi-hung", "is stopped"},
		{"not registered", []func(*snapshot){unregistered}, "csi-driver-missing", "disk is not registered"},
		{"registry not read", []func(*snapshot){unregistered, func(s *snapshot) { s.Node.Drivers.Registry = "" }}, "", ""},
		{"dead", []func(*snapshot){func(s *snapshot) { s.Node.Plugins[0].Dead = true }}, "csi-driver-missing", "disk is not running"},
		{"not attached", []func(*snapshot){func(s *snapshot) {
			s.Claims["data"], s.Node.Plugins[0].Process.Stopped = evidence.PersistentVolume{Unattached: true}, true
		}}, "volume-not-attached", "volume data"},
		{"claim got no device", []func(*snapshot){claiming("gpu")}, "", ""},
		{"claim fails", []func(*snapshot){claiming("gpu"), failing}, "device-not-prepared", "DRA driver gpu has not prepared ResourceClaim c"},
		{"claim is prepared", []func(*snapshot){claiming("gpu"), func(s *snapshot) { s.Recorded[0].Prepared = true }}, "", ""},
		{"claim needed no device", []func(*snapshot){claiming("gpu"), working("kuberuntime.createPodSandbox")}, "", ""},
		{"one of two fails", []func(*snapshot){claiming("gpu", "nic"), failing}, "device-not-prepared", "one of their DRA drivers"},
		{"one of two hangs", []func(*snapshot){claiming("gpu", "nic"), working("cm/dra/plugin.(*DRAPlugin).NodePrepareResources", "nic", "gpu")}, "device-not-prepared", "nic has not answered"},
	} {
		t.Run(test.name, func(t *testing.T) {
			s := waitingForDisk()
			for _, change := range test.changes {
				change(&s)
			}
			got, _ := firstProven(only("csi-hung", "csi-driver-missing", "volume-not-attached", "device-not-prepared"), s)
			if got.Code != test.code || !strings.Contains(got.Summary, test.summary) {
				t.Errorf("got %+v", got)
			}
			if strings.Contains(got.Summary+got.Advice, "kube-system") || strings.Contains(fmt.Sprint(got), "vol-1") || strings.Contains(fmt.Sprint(got), "s3fs") {
				t.Errorf("the driver's pod, the volume's handle or an old child is in %+v", got)
			}
		})
	}
}

func TestCSIHungSaysHowLongTheKubeletMayBackOff(t *testing.T) {
	for age, want := range map[time.Duration]time.Duration{time.Minute: 12500 * time.Millisecond, time.Hour: 134 * time.Second} {
		s := waitingForDisk()
		s.Since, s.Node.Stacks.Kubelet = s.Node.Now.Add(-age), csiCall("NodeStageVolume", "disk", "vol-1")
		if got := Explain(s); got.Code != "csi-hung" || got.Volume != "data" || got.RetriedWithin != want {
			t.Errorf("after %s: got %+v", age, got)
		}
	}
}

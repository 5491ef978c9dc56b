package plugins

import "testing"

func TestWhichProcessServesAResource(t *testing.T) {
	servers := []server{
		{"nvidia-gpu.sock", 1}, {"gpu.intel.com-i915.sock", 2}, {"kubevirt-kvm.sock", 3}, {"kubevirt-tun.sock", 3},
		{"acme-nic.sock", 4}, {"acme-nic-fast.sock", 5}, {"plugin.sock", 6},
	}
	for resource, want := range map[string]int{
		"nvidia.com/gpu": 1, "gpu.intel.com/i915": 2, "devices.kubevirt.io/kvm": 3, "amd.com/gpu": 0, "acme.io/nic": 0, "odd": 0,
	} {
		if got := serverOf(resource, len(servers), servers); got.pid != want {
			t.Errorf("%s: got %+v, want process %d", resource, got, want)
		}
	}
	if got := serverOf("amd.com/gpu", 1, servers[6:]); got.pid != 6 {
		t.Errorf("the only plugin: %+v", got)
	}
}

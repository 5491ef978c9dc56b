package cri

import (
	"fmt"
	"testing"
)

func TestPoolsOfHostLocal(t *testing.T) {
	for ipam, want := range map[string]string{
		`"type": "host-local", "subnet": "10.42.0.0/24"`: "[{/var/lib/cni/networks/net [{10.42.0.1 10.42.0.254}]}]",
		`"type": "host-local", "dataDir": "/run/ipam", "ranges": [[{"subnet": "10.0.0.0/8", "rangeStart": "10.1.0.5", "rangeEnd": "10.1.0.9"}],
			[{"subnet": "fd00::/120"}]]`: "[{/run/ipam/net [{10.1.0.5 10.1.0.9}]} {/run/ipam/net [{fd00::1 fd00::ff}]}]",
		`"type": "host-local", "subnet": "usePodCidr"`:   "[]",
		`"type": "whereabouts", "subnet": "10.0.0.0/24"`: "[]",
	} {
		if got := fmt.Sprint(poolsIn(`{"name": "net", "plugins": [{"ipam": {` + ipam + `}}, {}]}`)); got != want {
			t.Errorf("%s: got %s, want %s", ipam, got, want)
		}
	}
}

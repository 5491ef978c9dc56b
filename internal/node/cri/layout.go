package cri

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"path"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// LeasesDir is where host-local keeps a directory for each network, unless it is told otherwise.
const LeasesDir = "/var/lib/cni/networks"

// layoutIn reads containerd's verbose status. That has its whole configuration, credentials included: keep nothing else.
func layoutIn(info map[string]string) evidence.Layout {
	var config struct{ ContainerdRootDir, StateDir string }
	var cni struct {
		PluginConfDir string
		Networks      []struct{ Config struct{ Source string } }
	}
	// Other runtimes say other things, or nothing.
	_, _ = json.Unmarshal([]byte(info["config"]), &config), json.Unmarshal([]byte(info["cniconfig"]), &cni)
	layout := evidence.Layout{Root: config.ContainerdRootDir, CNIConfig: cni.PluginConfDir}
	if config.StateDir != "" {
		layout.State = path.Dir(config.StateDir) // that is the CRI plugin's own, which need not exist
	}
	for _, network := range cni.Networks {
		layout.Pools = append(layout.Pools, poolsIn(network.Config.Source)...)
	}
	return layout
}

type hostLocalRange struct{ Subnet, RangeStart, RangeEnd string }

func poolsIn(conflist string) (pools []evidence.AddressPool) {
	var network struct {
		Name    string
		Plugins []struct {
			IPAM struct {
				Type, DataDir string
				hostLocalRange
				Ranges [][]hostLocalRange
			}
		}
	}
	_ = json.Unmarshal([]byte(conflist), &network) // Another plugin's fields may have other types.
	for _, plugin := range network.Plugins {
		ipam := plugin.IPAM
		if ipam.Type != "host-local" {
			continue
		}
		for _, set := range append(ipam.Ranges, []hostLocalRange{ipam.hostLocalRange}) {
			pool := evidence.AddressPool{Dir: path.Join(cmp.Or(ipam.DataDir, LeasesDir), network.Name)}
			for _, r := range set {
				if ends, ok := r.ends(); ok {
					pool.Ranges = append(pool.Ranges, ends)
				}
			}
			if len(pool.Ranges) > 0 {
				pools = append(pools, pool)
			}
		}
	}
	return pools
}

// ends leaves out the subnet's own address and, for IPv4, its broadcast address.
func (r hostLocalRange) ends() (evidence.AddressRange, bool) {
	subnet, err := netip.ParsePrefix(r.Subnet)
	if err != nil {
		return evidence.AddressRange{}, false
	}
	top := subnet.Addr().AsSlice()
	for bit := subnet.Bits(); bit < 8*len(top); bit++ {
		top[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(top)
	if last.Is4() {
		last = last.Prev()
	}
	start, _ := netip.ParseAddr(r.RangeStart)
	end, _ := netip.ParseAddr(r.RangeEnd)
	return evidence.AddressRange{First: cmp.Or(start, subnet.Masked().Addr().Next()), Last: cmp.Or(end, last)}, true
}

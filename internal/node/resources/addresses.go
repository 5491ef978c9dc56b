package resources

import (
	"math/big"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// maxAddresses is the size of the largest pool whose leases are read.
const maxAddresses = 1 << 16

var (
	rangeSetInError = regexp.MustCompile(`failed to allocate for range \d+: no IP addresses available in range set: ([0-9a-f.:,-]+)`)
	sandboxInLease  = regexp.MustCompile(`^[0-9a-f]{64}\b`)
)

// addresses counts the leases of the CNI plugin host-local.
func addresses(in evidence.Inspection) (found []evidence.Resource) {
	owners := in.Node.Runtime.Owners()
	pools := in.Node.Runtime.Layout.Pools
	if len(pools) == 0 {
		pools = poolsInErrors(in.Steps, cri.LeasesDir)
	}
	for _, pool := range pools {
		if r := countLeases(pool, owners); r.Used > 0 {
			found = append(found, r)
		}
	}
	return found
}

// poolsInErrors is for a plugin that works out host-local's range as it runs, as flannel does. Only the error has it then.
func poolsInErrors(steps []evidence.Snapshot, leasesDir string) (pools []evidence.AddressPool) {
	for _, s := range steps {
		m := rangeSetInError.FindStringSubmatch(s.Failure.Error)
		if m == nil || s.Failure.Step != step.RunPodSandbox {
			continue
		}
		var ranges []evidence.AddressRange
		for ends := range strings.SplitSeq(m[1], ",") {
			from, to, _ := strings.Cut(ends, "-")
			first, _ := netip.ParseAddr(from)
			last, _ := netip.ParseAddr(to)
			ranges = append(ranges, evidence.AddressRange{First: first, Last: last})
		}
		for _, dir := range proc.Subdirs(leasesDir) {
			pools = append(pools, evidence.AddressPool{Dir: dir, Ranges: ranges})
		}
		break
	}
	return pools
}

func countLeases(pool evidence.AddressPool, owners map[string]string) evidence.Resource {
	r := evidence.Resource{Kind: evidence.Addresses, Scopes: []evidence.Scope{evidence.OfNode}, Path: pool.Dir}
	var names []string
	for _, ends := range pool.Ranges {
		// That is one short of the range's size, as one address is the gateway's.
		size := new(big.Int).Sub(new(big.Int).SetBytes(ends.Last.AsSlice()), new(big.Int).SetBytes(ends.First.AsSlice()))
		if !ends.First.IsValid() || size.Sign() < 0 || size.Cmp(big.NewInt(maxAddresses)) > 0 {
			return evidence.Resource{}
		}
		r.Total, names = r.Total+size.Int64(), append(names, ends.First.String()+"-"+ends.Last.String())
	}
	entries, _ := os.ReadDir(pool.Dir)
	for _, entry := range entries {
		address, err := netip.ParseAddr(entry.Name())
		if err != nil || !entry.Type().IsRegular() || !slices.ContainsFunc(pool.Ranges, func(ends evidence.AddressRange) bool {
			return !address.Less(ends.First) && !ends.Last.Less(address)
		}) {
			continue
		}
		r.Used++
		// The time is read last, so that a lease that has just changed hands is seen to be new.
		if id := sandboxInLease.FindString(proc.Text(filepath.Join(pool.Dir, entry.Name()))); id != "" && owners[id] == "" {
			if info, err := entry.Info(); err == nil {
				r.Unlisted = append(r.Unlisted, evidence.AddressLease{SandboxID: id, Since: info.ModTime()})
			}
		}
	}
	r.Total, r.Range = max(r.Total, r.Used), strings.Join(names, ",") // the gateway may be outside the range
	return r
}

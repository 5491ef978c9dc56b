package plugins

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

const maxCheckpoint = 4 << 20

// readCheckpoint returns the resource claims in the kubelet's dra_manager_state, by pod UID.
func readCheckpoint(path string) (map[string][]evidence.DeviceClaim, error) {
	data, err := proc.ReadFile(path, maxCheckpoint)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var envelope struct{ Data string }
	var state struct {
		ClaimInfoStateList []struct {
			ClaimName   string
			PodUIDs     map[string]struct{}
			DriverState map[string]struct{ Devices []struct{} }
		}
	}
	if err := cmp.Or(json.Unmarshal(data, &envelope), json.Unmarshal([]byte(envelope.Data), &state)); err != nil {
		return nil, fmt.Errorf("the kubelet's record of resource claims: %w", err)
	}
	claims := map[string][]evidence.DeviceClaim{}
	for _, claim := range state.ClaimInfoStateList {
		for uid := range claim.PodUIDs {
			for driver, part := range claim.DriverState {
				claims[uid] = append(claims[uid], evidence.DeviceClaim{Name: claim.ClaimName, Driver: driver, Prepared: len(part.Devices) > 0})
			}
		}
	}
	for _, list := range claims {
		slices.SortFunc(list, func(a, b evidence.DeviceClaim) int {
			return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Driver, b.Driver))
		})
	}
	return claims, nil
}

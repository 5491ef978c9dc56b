package goroutines

import (
	"maps"
	"slices"

	"github.com/crilens/crilens/internal/node/gomem"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// known is the names that crilens has from elsewhere. No other string is taken from a program's memory.
type known struct {
	names gomem.Names
	// pods has the pod's UID for each name that only one pod has.
	pods map[string]string
	// containers has each container's ID under itself, and images each image under the name that the kubelet gives it.
	containers, images map[string]string
	// wanted has the UIDs of the pods with a step to explain.
	wanted map[string]bool
}

func knownIn(in evidence.Inspection) known {
	k := known{pods: in.Node.Runtime.Owners(in.Steps...), containers: map[string]string{}, images: map[string]string{}, wanted: map[string]bool{}}
	var names []string
	for uid, pod := range in.Node.Runtime.Pods {
		k.pods[uid] = uid
		for _, c := range pod.Containers {
			k.containers[c.ID] = c.ID
		}
	}
	for _, s := range in.Steps {
		if uid := s.Pod.UID; uid != "" {
			k.pods[uid] = uid
			k.wanted[uid] = k.wanted[uid] || !s.SkipCostlyCollectors
		}
		k.images[s.Image] = s.Image
		for _, c := range s.Specs() {
			k.images[c.Image], k.images[c.Image+":latest"] = c.Image, c.Image
		}
		for _, v := range s.Claims {
			names = append(names, v.Name)
		}
		for _, v := range slices.Concat(s.Volumes.Unready, s.Volumes.Unreleased) {
			names = append(names, v.Name, v.Source, v.CSI.Handle)
		}
	}
	for _, p := range in.Node.Plugins {
		names = append(names, p.Name, p.Socket)
	}
	k.names = gomem.NewNames(slices.Concat(names, slices.Collect(maps.Keys(k.pods)), slices.Collect(maps.Keys(k.images))))
	return k
}

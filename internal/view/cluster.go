package view

import "time"

// ClusterStatus is the answer of "kubectl crilens status", and of its explain for a workload. Pods are ordered worst first.
type ClusterStatus struct {
	SchemaVersion int       `json:"schemaVersion"`
	Time          time.Time `json:"time"`
	// Scope is such as "in namespace shop". It is empty if one thing was asked about.
	Scope string   `json:"-"`
	Notes []string `json:"notes,omitempty"`
	// NodeCauses has the nodes that are stalled or unreachable.
	NodeCauses []ClusterNodeCause `json:"nodeCauses"`
	Causes     []CauseGroup       `json:"causes"`
	Pods       []ClusterPod       `json:"pods"`
	// Goals has the workload or node that was asked about, or else the workloads that lack pods or have failed.
	Goals []Goal `json:"goals,omitempty"`
}

// Goal says how far a workload or a node is from where it should be. State follows its name in a sentence.
type Goal struct {
	Owner
	State   string `json:"state"`
	Reached bool   `json:"reached"`
}

// ClusterNodeCause is trouble of one whole node.
type ClusterNodeCause struct {
	Node string `json:"node"`
	NodeCause
}

// CauseGroup is one cause, and the pods that it holds up. Its text is that of the first pod. One that holds up a
// workload itself has no pods.
type CauseGroup struct {
	NodeCause
	Owners []Owner  `json:"owners,omitempty"`
	Nodes  []string `json:"nodes,omitempty"`
}

// ClusterPod is the answer of "kubectl crilens explain" for a pod, and an element of a ClusterStatus.
type ClusterPod struct {
	Explanation
	Owner Owner `json:"owner,omitzero"`
	// Warned is set if the cause is from a warning of the node's crilens.
	Warned bool `json:"-"`
}

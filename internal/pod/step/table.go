package step

import "time"

// A Trait is something that other code asks about a step. Traits combine with |.
type Trait uint

// The traits.
const (
	// Starts, Stops and Removes say which way the step moves its pod.
	Starts Trait = 1 << iota
	Stops
	Removes
	// Wait is a step in which the kubelet makes no call for the pod.
	Wait
	// Hook is a lifecycle hook. Only an exec hook makes a call.
	Hook
	// Workload is a step whose time goes by the pod's own code, and not by the node.
	Workload
	// Assumed is a wait that is named from the pod's status alone. Evidence may show it to be another step.
	Assumed
	// NoTask is a step that involves neither the pod's shim nor its OCI runtime.
	NoTask
	// Retried is a call that the kubelet makes again after any failure.
	Retried
	// RetriedIfAbandoned is a call that the kubelet makes again only if it got no answer. After an error it makes a new
	// container instead, under its own back-off.
	RetriedIfAbandoned
	// HoldsDeletion is a step that the kubelet lets finish before it begins to stop a deleted pod.
	HoldsDeletion
	// CutOnDelete is a step that enforce.cancelOnDelete ends.
	CutOnDelete
	// HasProgress is a step whose progress is measured, so that it is inspected at a steady rate while it moves.
	HasProgress
	// Endless is a call that is meant never to end. It has no budget.
	Endless

	// Lifecycle is any step that moves a pod along, as opposed to a poll or a probe that runs beside it.
	Lifecycle = Starts | Stops | Removes | Wait
)

// DefaultCallBudget is the budget of a step whose row gives none. One whose budget is Never is not reported.
const DefaultCallBudget, Never time.Duration = 10 * time.Second, -1

// Row is all that is true of one step.
type Row struct {
	Name Name
	// Budget is the default. It is zero for a step that shares that of all ordinary calls.
	Budget time.Duration
	Traits Trait
	// NoDeadline says why the step may not be cut, where there is a reason of its own.
	NoDeadline string
}

const notACall = "it is not a call, so there is nothing to cut"

// Table has a row for each step that is more than an ordinary call.
var Table = []Row{
	{Name: RunPodSandbox, Budget: 30 * time.Second, Traits: Starts | Retried | HoldsDeletion},
	{Name: PullImage, Budget: 2 * time.Minute, Traits: Starts | Retried | HoldsDeletion | NoTask | CutOnDelete | HasProgress},
	{Name: CreateContainer, Traits: Starts | Retried | HoldsDeletion},
	{Name: StartContainer, Traits: Starts | RetriedIfAbandoned | HoldsDeletion},
	{Name: StopContainer, Budget: 10 * time.Second, Traits: Stops | Retried},
	{Name: StopPodSandbox, Traits: Stops | Retried},
	{Name: RemoveContainer, Traits: Removes | Retried},
	{Name: RemovePodSandbox, Traits: Removes | Retried},
	{Name: ExecSync, Budget: 10 * time.Second, NoDeadline: "a probe has its own timeout; for a hook, set one on PostStartHook"},
	{Name: GetContainerEvents, Traits: Endless},

	{Name: PostStartHook, Budget: time.Minute, Traits: Starts | Hook | Workload | HoldsDeletion | CutOnDelete},
	{Name: PreStopHook, Traits: Stops | Hook | Workload, NoDeadline: "the kubelet ends it with the grace period, and crilens never cuts into that"},
	{Name: VolumeSetup, Budget: 2 * time.Minute, Traits: Wait | Assumed | NoTask, NoDeadline: notACall},
	{Name: VolumeTeardown, Budget: 2 * time.Minute, Traits: Wait | Assumed | NoTask, NoDeadline: notACall},
	{Name: PullQueue, Budget: 2 * time.Minute, Traits: Wait | NoTask | HoldsDeletion, NoDeadline: notACall},
	{Name: InitContainer, Budget: 10 * time.Minute, Traits: Wait | Workload, NoDeadline: notACall},
	{Name: KubeletWait, Budget: time.Minute, Traits: Wait | Assumed, NoDeadline: notACall},
	{Name: Scheduling, Budget: Never, Traits: Wait | NoTask, NoDeadline: notACall},
	{Name: Readiness, Budget: Never, Traits: Wait | Workload | NoTask, NoDeadline: notACall},
}

// Row returns the step's row, which is zero for an ordinary call.
func (n Name) Row() Row {
	for i := range Table {
		if Table[i].Name == n {
			return Table[i]
		}
	}
	return Row{}
}

// Is reports whether the step has any of the traits.
func (n Name) Is(traits Trait) bool { return n.Row().Traits&traits != 0 }

// With lists the steps that have any of the traits, in the table's order.
func With(traits Trait) []Name {
	var names []Name
	for _, row := range Table {
		if row.Traits&traits != 0 {
			names = append(names, row.Name)
		}
	}
	return names
}

package host

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// settledAfter is the age from which a process has joined its cgroup and its namespaces.
	settledAfter = time.Second
	maxComm      = 15
	maxName      = 64
)

// scope is what sets the runtime and its helpers apart from everything in a pod. A pod chooses its processes' names,
// arguments and environment, but not their mount namespace or their cgroup.
type scope struct {
	mounts string
	uid    int
	// outer are the IDs of the containers that the node itself runs in, as under kind.
	outer []string
}

// identity is what a process is, which changes only when it executes another program. Of its arguments and its
// environment, it holds nothing but IDs and known verbs.
type identity struct {
	image   uint64
	comm    string
	settled bool

	name string
	// container and unit are from its cgroup.
	container, unit string
	// trusted is set in the runtime's scope. The fields below it are read only there.
	trusted bool

	cniVerb, cniPod string
	ociVerb, ociID  string
	// shimID is set for a shim or conmon: the container or sandbox that it was started for.
	shimID, shimPod string
	// forExec is set for one that runs a hook or a probe of that container.
	forExec bool
	// volumePod is the pod whose directory its arguments name, as those of mount and umount do.
	volumePod string
	// server is the host that it mounts from, if it is such a command.
	server string
}

// identify returns nil if the process cannot be read for now.
func (ins *inspection) identify(ctx context.Context, p *process) *identity {
	// An exiting process has lost what it was known by.
	if id := p.id; id != nil && (p.Image == 0 || id.settled && id.image == p.Image && id.comm == p.Comm) {
		return id
	}
	stat, home, settled := p.Stat, ins.scope, ins.age(p) > settledAfter
	if id, ok := ins.identities.Do(ctx, ins.identityPool, p.key(), func() *identity { return readIdentity(ins.view, stat, home, settled) }); ok {
		p.id = id
	}
	return p.id
}

func readScope(view *proc.View, pid int) scope {
	status, _ := view.Status(pid)
	return scope{mounts: view.Link(pid, "ns/mnt"), uid: status.UIDs[0], outer: view.Cgroups(pid).ContainerIDs()}
}

func readIdentity(view *proc.View, stat proc.Stat, home scope, settled bool) *identity {
	pid := stat.PID
	id := &identity{image: stat.Image, comm: stat.Comm, settled: settled, unit: safetext.Name(view.Cgroups(pid).Unit())}
	id.container = cmp.Or(slices.DeleteFunc(view.Cgroups(pid).ContainerIDs(), func(id string) bool { return slices.Contains(home.outer, id) })...)
	exe := view.Link(pid, "exe")
	if id.container == "" && home.mounts != "" && view.Link(pid, "ns/mnt") == home.mounts {
		status, ok := view.Status(pid)
		id.trusted = ok && status.UIDs[0] == home.uid
	}
	if !id.trusted {
		id.name = containedName(stat.Comm, exe)
		return id
	}

	args := view.Args(pid)
	id.name = trustedName(stat.Comm, exe, args)
	id.cniVerb, id.cniPod = parseCNI(view.Environ(pid))
	if kind := evidence.ShimNamed(id.name); kind.Prefix != "" {
		bundle := "cwd"
		if dir := option(args, kind.BundleFlags...); dir != "" {
			bundle = "root/" + dir
		}
		id.shimID, id.shimPod = cmp.Or(option(args, kind.IDFlags...), path.Base(view.Link(pid, "cwd"))), bundlePod(view.Path(pid, bundle), kind)
		id.forExec = slices.ContainsFunc(args, func(arg string) bool { return slices.Contains(kind.ExecFlags, arg) })
	} else {
		id.ociVerb, id.ociID = parseOCI(args)
		if id.volumePod = parseVolumePod(args); id.volumePod != "" {
			id.server = parseServer(args)
		}
	}
	return id
}

// containedName prefers the executable to the name that the process gave itself, which may be made of its arguments.
// A shell or a multi-call binary says too little, and the kernel names those after the script or the link.
func containedName(comm, exe string) string {
	name := path.Base(exe)
	if slices.Contains([]string{".", "/", "busybox", "toybox", "coreutils", "bash", "dash"}, name) {
		name, _, _ = strings.Cut(comm, " ")
	}
	return safetext.Line(name, maxName)
}

// trustedName is the file that was executed, which for a script is not exe. The kernel cuts it short in comm.
func trustedName(comm, exe string, args []string) string {
	for _, file := range append([]string{exe}, args[:min(len(args), 3)]...) {
		if base := path.Base(file); len(comm) == maxComm && strings.HasPrefix(base, comm) {
			return strings.Clone(safetext.Line(base, maxName))
		}
	}
	return safetext.Line(comm, maxName)
}

var (
	cniVerbs = []string{"ADD", "DEL", "CHECK"}
	// The commands that are meant to return at once. An exec is one only when detached.
	ociVerbs = []string{"create", "start", "kill", "delete", "state", "ps", "pause", "resume", "update", "exec"}

	cniVariable = lazy.Regexp(`^CNI_COMMAND=(` + strings.Join(cniVerbs, "|") + `)$|^CNI_ARGS=(?:.*;)?K8S_POD_UID=([0-9A-Za-z-]{1,64})(?:;|$)`)
	containerID = lazy.Regexp(`^[0-9a-f]{64}$`)
	podUID      = lazy.Regexp(`^[0-9A-Za-z-]{1,64}$`)
)

func parseCNI(environ []string) (verb, pod string) {
	for _, variable := range environ {
		if m := cniVariable().FindStringSubmatch(variable); m != nil {
			verb, pod = cmp.Or(m[1], verb), cmp.Or(m[2], pod)
		}
	}
	if verb == "" || pod == "" {
		return "", ""
	}
	return strings.Clone(verb), strings.Clone(pod)
}

// parseOCI recognises the command line that all OCI runtimes share: options, a verb, more options and an ID.
func parseOCI(args []string) (verb, id string) {
	at := slices.IndexFunc(args, func(arg string) bool { return slices.Contains(ociVerbs, arg) })
	if at < 1 {
		return "", ""
	}
	verb, rest := ociVerbs[slices.Index(ociVerbs, args[at])], args[at+1:]
	i := slices.IndexFunc(rest, containerID().MatchString)
	if i < 0 || verb == "exec" && !slices.Contains(rest[:i], "--detach") && !slices.Contains(rest[:i], "-d") {
		return "", ""
	}
	return verb, strings.Clone(rest[i])
}

// parseVolumePod goes by the mount's target, which comes last. The source before it is the pod's to choose.
func parseVolumePod(args []string) string {
	for _, arg := range slices.Backward(args) {
		for at := range proc.VolumePaths(arg) {
			if podUID().MatchString(at.UID) {
				return strings.Clone(at.UID)
			}
		}
	}
	return ""
}

var remoteSource = lazy.Regexp(`^(\[[0-9a-fA-F:]+\]|[\w.-]{1,253}):/`)

// parseServer takes the host from a source such as nfs.example.com:/export.
func parseServer(args []string) string {
	for _, arg := range args {
		if m := remoteSource().FindStringSubmatch(arg); m != nil {
			return strings.Clone(m[1])
		}
	}
	return ""
}

// option returns the argument that follows one of the flags.
func option(args []string, flags ...string) string {
	if i := slices.IndexFunc(args, func(arg string) bool { return slices.Contains(flags, arg) }); i >= 0 && i+1 < len(args) {
		return strings.Clone(args[i+1])
	}
	return ""
}

// Package errtable says what the common errors of the kubelet, containerd, CRI-O, runc, crun and the CNI plugins mean.
//
// An error is a chain of clauses, each added by one layer. Match takes the known ones off its front, which tells what
// was being done, and compares the rest with the rows from its first word on. It never searches, so a name that an error
// repeats cannot pass for the error itself.
package errtable

import (
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/crilens/crilens/internal/text/lazy"
)

// A Row is one error that is understood.
type Row struct {
	// Name stands for the error where its text may not be kept.
	Name string
	// Means is one clause. Like Advice it reaches the pod's users.
	Means, Advice string
	// Vague is set if Means says less than the error, which is then worth quoting too.
	Vague bool
	// OnNode is set if only the node's operator can follow Advice.
	OnNode bool
	// Passes is set if waiting may mend an error that is not OnNode. The others take a change of the pod or of what it names.
	Passes bool
	// Agent is set if the error is likely that of the network's own pod on the node.
	Agent bool
	// Command only looks. It is for a shell, once {namespace}, {pod}, {node}, {host} and {hostname} are filled in.
	Command string
	// Field, in place of Command, is the part of the container's spec to show.
	Field string

	during  task
	pattern string
}

// An Error is a row, and the server that the error names, if any.
type Error struct {
	Row
	Host string
}

// A task is what was being done when an error arose.
type task int

const (
	anything task = iota
	pulling
	addingNetwork
	removingNetwork
	specifying // the runtime makes a container's spec and filesystem
	starting   // the OCI runtime starts a process
)

const (
	// name is an image, a URL, an ID or an address, none of which has a space in it.
	name = `\S+`
	host = `(?P<host>(?:[a-z0-9][a-z0-9.-]*|\[[0-9a-f:.]+\])(?::\d+)?)`
	url  = `"?https?://` + host + `/\S*`
	// hidden is what redact.Outline leaves of a command or a path, with any reasons that it found in there. The true
	// reason comes last.
	hidden = `.*`
)

// wrappers are the clauses that say only where an error arose.
var wrappers = []struct {
	begins  task
	pattern string
}{
	{anything, `rpc error: code = \w+ desc = |failed to (?:start|create) sandbox ` + name + `: `},
	{pulling, `(?:Back-off pulling image ` + name + `|ErrImagePull|failed to pull and unpack image ` + name + `): `},
	{anything, `failed to (?:resolve (?:reference ` + name + `|image)|copy|do request|authorize|fetch (?:anonymous|oauth) token): `},
	{anything, `httpReadSeeker: failed open: |(?:Head|Get|Post|Put|Patch|Delete) ` + url + `:? `},
	{addingNetwork, `failed to setup network for sandbox ` + name + `: `},
	{removingNetwork, `failed to destroy network for sandbox ` + name + `: `},
	{anything, `plugin type=` + name + `(?: name=` + name + `)? failed \((?:add|delete)\): |failed to delegate add: |error getting ClusterInformation: `},
	{anything, `Error processing volume: |MountVolume\.\w+ failed for volume ` + name + ` ?: `},
	{specifying, `failed to (?:generate (?:container ` + name + ` )?spec(?: opts)?|apply OCI options|create containerd container|get container spec opts): `},
	{anything, `failed to (?:create (?:containerd|shim) task|create shim|start shim|exec in container|start exec ` + name + `): `},
	{starting, `OCI runtime (?:create|start|exec) failed: |container create failed: `},
	{anything, `(?:runc create failed|exec failed|unable to start container process|error during container init): `},

	// CRI-O's own.
	{pulling, `RegistryUnavailable: |image pull failed for ` + name + ` because the registry is unavailable: `},
	{pulling, `unable to pull image or OCI artifact: pull image err: |\(Mirrors also failed: .*\]\): ` + name + `: `},
	{pulling, `(?:initializing source|pinging container registry|reading manifest ` + name + ` in|Failed to inspect image) ` + name + `: `},
	{addingNetwork, `failed to create pod network sandbox ` + name + `: error adding pod ` + name + ` to CNI network ` + name + `: `},
	{removingNetwork, `(?:network teardown failed|failed to destroy network) for pod sandbox ` + name + `: error removing pod ` + name + ` from CNI network ` + name + `: `},
}

type patterns struct{ wrappers, rows []*regexp.Regexp }

var compiled = sync.OnceValue(func() (p patterns) {
	compile := func(pattern string) *regexp.Regexp { return regexp.MustCompile(`(?i)^(?:` + pattern + `)`) }
	for _, w := range wrappers {
		p.wrappers = append(p.wrappers, compile(w.pattern))
	}
	for _, row := range table {
		p.rows = append(p.rows, compile(row.pattern))
	}
	return p
})

// endings are what containerd puts after the OCI runtime's error, and CRI-O after a pull's.
var endings = lazy.Regexp(`(?:: unknown|; artifact err: .*)?\s*$`)

// The kubelet tries a pull with each login that fits, and reports their errors as a list.
var (
	pullList = lazy.Regexp(`^(?:Back-off pulling image \S+: ErrImagePull: )?\[(.*)\]$`)
	nextPull = lazy.Regexp(`, (rpc error: |failed to pull and unpack |unable to pull |initializing source )`)
)

// Match finds the row for an error, as package redact has left it. Of a list of pulls it takes the first whose login
// was accepted, as the others, such as one that is anonymous, say nothing of the image.
func Match(text string) (found Error, ok bool) {
	list := pullList().FindStringSubmatch(text)
	if list == nil {
		return matchOne(text)
	}
	for _, one := range strings.Split(nextPull().ReplaceAllString(list[1], "\n$1"), "\n") {
		if found, ok = matchOne(one); found.Name != "registry-login" {
			break
		}
	}
	return found, ok
}

func matchOne(text string) (found Error, ok bool) {
	rest, during := endings().ReplaceAllString(text, ""), anything
	take := func(pattern *regexp.Regexp) bool {
		m := pattern.FindStringSubmatch(rest)
		if m == nil {
			return false
		}
		if i := pattern.SubexpIndex("host"); i >= 0 && m[i] != "" {
			found.Host = m[i]
		}
		rest = rest[len(m[0]):]
		return true
	}
	for {
		i := slices.IndexFunc(compiled().wrappers, take)
		if i < 0 {
			break
		}
		if wrappers[i].begins != anything {
			during = wrappers[i].begins
		}
	}
	for i, row := range table {
		// CRI-O does not say that it was making a spec.
		if (row.during == during || row.during == specifying && during == anything) && take(compiled().rows[i]) {
			found.Row = row
			return found, true
		}
	}
	return Error{}, false
}

// Named finds a row by its name.
func Named(name string) (Error, bool) {
	if i := slices.IndexFunc(table, func(row Row) bool { return row.Name == name }); i >= 0 {
		return Error{Row: table[i]}, true
	}
	return Error{}, false
}

package host

import (
	"context"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	managerSocket = "/run/systemd/private"
	busSocket     = "/run/dbus/system_bus_socket"
)

// Systemd finds out whether systemd and the system's D-Bus daemon answer. It only says hello: it logs in to each and
// hangs up, and calls no method. At most one greeting is outstanding to each.
type Systemd struct {
	ctx          context.Context
	manager, bus try.One[struct{}]
}

// NewSystemd returns a collector whose greetings last until ctx ends.
func NewSystemd(ctx context.Context) *Systemd { return &Systemd{ctx: ctx} }

// Gather fills in Node.Systemd.
func (co *Systemd) Gather(ctx context.Context, view *proc.View, _ evidence.Inspection) (add func(*evidence.Inspection), err error) {
	seen := co.look(ctx, view, try.Patience)
	return func(in *evidence.Inspection) { in.Node.Systemd = seen }, nil
}

// AskSystemd greets the daemons once, and waits for them until ctx ends.
func AskSystemd(ctx context.Context, view *proc.View) evidence.Systemd {
	// A greeting that ended with ctx would pass for an answer.
	greetings, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	defer hangUp()
	return NewSystemd(greetings).look(ctx, view, math.MaxInt64)
}

func (co *Systemd) look(ctx context.Context, view *proc.View, patience time.Duration) evidence.Systemd {
	root := view.Path(1, "root") // the node's own files, also from a pod
	cgroups := managedCgroups(root)
	if cgroups == "" {
		return evidence.Systemd{}
	}
	co.manager.Start(nil, func() struct{} { return co.greet(root + managerSocket) })
	co.bus.Start(nil, func() struct{} { return co.greet(root + busSocket) })
	try.WaitAll(ctx, patience, &co.manager, &co.bus)
	return evidence.Systemd{
		Manager: daemon(view, &co.manager, managerSocket, cgroups, "init.scope"),
		Bus:     daemon(view, &co.bus, busSocket, cgroups, "system.slice/dbus.service", "system.slice/dbus-broker.service"),
	}
}

// managedCgroups returns systemd's hierarchy if the pods are in it, which is so with the systemd cgroup driver.
func managedCgroups(root string) string {
	for _, dir := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/systemd"} {
		if _, err := os.Stat(root + dir + "/kubepods.slice"); err == nil {
			return dir
		}
	}
	return ""
}

// greet returns once the daemon has answered, or is known not to be there: clients then go another way, or fail at once.
func (co *Systemd) greet(path string) (done struct{}) {
	conn, err := socket.Dial(co.ctx, path)
	if err != nil {
		return done
	}
	defer conn.Close()
	defer context.AfterFunc(co.ctx, func() { _ = conn.Close() })()
	if _, err := fmt.Fprintf(conn, "\x00AUTH EXTERNAL %x\r\n", strconv.Itoa(os.Geteuid())); err == nil {
		_, _ = conn.Read(make([]byte, 64)) // any answer will do
	}
	return done
}

// daemon finds a silent daemon by its unit: systemd holds the bus's socket too, so that does not tell who serves it.
func daemon(view *proc.View, greeting *try.One[struct{}], path, cgroups string, units ...string) evidence.Daemon {
	d := evidence.Daemon{Socket: path}
	if !greeting.Outstanding() {
		return d
	}
	d.Silent = time.Since(greeting.Began())
	root := view.Path(1, "root")
	for _, unit := range units {
		dir := cgroups + "/" + unit
		for member := range strings.FieldsSeq(proc.Text(root + dir + "/cgroup.procs")) {
			pid, _ := strconv.Atoi(member)
			if stat, ok := view.Stat(pid); ok && (d.PID == 0 || stat.State == 'T') {
				d.PID, d.Name, d.Stopped = pid, safetext.Name(stat.Comm), stat.State == 'T'
			}
		}
		if proc.Text(root+dir+"/cgroup.freeze") == "1" {
			d.FrozenBy = dir + "/cgroup.freeze"
		}
	}
	return d
}

// Package systemd has crilens's units, and the running process's side of them: the socket that systemd holds,
// readiness, the watchdog, and the hand-over to a successor.
package systemd

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	"github.com/coreos/go-systemd/v22/daemon"
)

// Listener returns the socket that systemd passed to this process, or nil if it passed none.
func Listener() (*net.UnixListener, error) {
	listeners, err := activation.Listeners()
	if err != nil || len(listeners) == 0 {
		return nil, err
	}
	l, ok := listeners[0].(*net.UnixListener)
	if !ok || len(listeners) > 1 {
		return nil, fmt.Errorf("systemd passed %d sockets; the socket unit must have one ListenStream=, with a path", len(listeners))
	}
	return l, nil
}

// Listens reports whether systemd takes notifications. Outside a unit of Type=notify, sending one does nothing.
func Listens() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// Ready says that calls are being served.
func Ready() error { return notify(daemon.SdNotifyReady) }

// Alive feeds the watchdog.
func Alive() error { return notify(daemon.SdNotifyWatchdog) }

// Extend asks for that much more time for the reload in progress.
func Extend(d time.Duration) error {
	return notify("EXTEND_TIMEOUT_USEC=" + strconv.FormatInt(d.Microseconds(), 10))
}

// HandOver makes pid the service's main process. systemd notices the death only of its own children, so pid must
// have been orphaned first.
func HandOver(pid int) error { return notify("MAINPID=" + strconv.Itoa(pid)) }

// Watchdog returns the time within which Alive must be called, or zero if there is no watchdog.
func Watchdog() time.Duration {
	limit, _ := daemon.SdWatchdogEnabled(false)
	return limit
}

func notify(state string) error {
	_, err := daemon.SdNotify(false, state)
	return err
}

// SuccessorEnv is the environment for a process that will become the main one. It lacks WATCHDOG_PID, which would tell
// the successor that the watchdog is another's.
func SuccessorEnv() []string { return environWithout("WATCHDOG_PID=") }

// ChildEnv is the environment for a process that must not send notifications to systemd.
func ChildEnv() []string { return environWithout("WATCHDOG_PID=", "WATCHDOG_USEC=", "NOTIFY_SOCKET=") }

// TracingEnv returns the variables in TracingFile. systemd's EnvironmentFile= would take a restart to change them.
func TracingEnv() []string {
	text, _ := os.ReadFile(TracingFile) // only the chart writes it
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == 0 })
}

func environWithout(prefixes ...string) []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	})
}

package fault

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// cniPlugin is a chained plugin that changes nothing.
func cniPlugin([]string) error {
	verb := os.Getenv("CNI_COMMAND")
	if verb == "VERSION" {
		fmt.Println(`{"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}`)
		return nil
	}
	var config struct {
		PrevResult json.RawMessage `json:"prevResult"`
	}
	if err := json.NewDecoder(os.Stdin).Decode(&config); err != nil {
		return fmt.Errorf("reading the network config: %w", err)
	}
	if hang, file, ok := strike(CNIPlugin, verb, cniArg("K8S_POD_NAMESPACE"), cniArg("K8S_POD_NAME"), ""); ok {
		if hang.Error != "" {
			return errors.Join(errors.New(hang.Error), json.NewEncoder(os.Stdout).Encode(map[string]any{"code": 999, "msg": hang.Error}))
		}
		if len(hang.Child) == 0 {
			sleepUntilLifted(file)
		} else if err := runChild(hang); err != nil {
			return err
		}
	}
	if verb != "ADD" {
		return nil
	}
	_, err := os.Stdout.Write(config.PrevResult)
	return err
}

func cniArg(name string) string {
	for pair := range strings.SplitSeq(os.Getenv("CNI_ARGS"), ";") {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}

func runChild(hang Hang) error {
	child := exec.Command(hang.Child[0], hang.Child[1:]...)
	if hang.ChildSurvives {
		child.Stdout, child.Stderr = os.Stdout, os.Stderr
	} else {
		child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	}
	return child.Run()
}

// waitForLock takes the lock on the file args[0], and keeps it until the process ends.
func waitForLock(args []string) error {
	fd, err := unix.Open(args[0], unix.O_CREAT|unix.O_RDONLY, 0o600)
	if err != nil {
		return err
	}
	return unix.Flock(fd, unix.LOCK_EX)
}

// waitForPOSIXLock is waitForLock with fcntl, whose locks are apart from those of flock.
func waitForPOSIXLock(args []string) error {
	fd, err := unix.Open(args[0], unix.O_RDWR, 0)
	if err != nil {
		return err
	}
	return unix.FcntlFlock(uintptr(fd), unix.F_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK})
}

// holder returns a program that holds the lock on the file args[0] for as long as the file args[1] exists.
func holder(lock func([]string) error) func([]string) error {
	return func(args []string) error {
		if err := lock(args); err != nil {
			return err
		}
		if err := recordHit(args[1], false); err != nil {
			return err
		}
		sleepUntilLifted(args[1])
		return nil
	}
}

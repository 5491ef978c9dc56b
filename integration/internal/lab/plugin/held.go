package plugin

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

// Held has a folder for each of the runtime's plugins, named after its program. A call hangs while that folder has a
// file of the call's name. Any text in the file is a command that the plugin runs and waits for. A plugin that hangs
// writes its PID to the file NAME.hit.
const Held = "/run/lab/held"

func whileHeld(ctx context.Context, file string) error {
	for ctx.Err() == nil {
		command, err := os.ReadFile(file)
		if err != nil {
			break
		}
		if _, err := os.Stat(file + ".hit"); err != nil {
			_ = os.WriteFile(file+".hit", []byte(strconv.Itoa(os.Getpid())), 0o644) // a test that waits for it fails
		}
		if argv := strings.Fields(string(command)); len(argv) > 0 {
			_ = exec.CommandContext(ctx, argv[0], argv[1:]...).Run() // it only passes the time
		}
		time.Sleep(200 * time.Millisecond)
	}
	return ctx.Err()
}

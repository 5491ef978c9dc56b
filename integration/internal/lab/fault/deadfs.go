package fault

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// deadFS mounts FUSE on the folder args[0] and reads no request, for as long as the file args[1] exists. Its exit
// closes the device, which fails every call that was blocked.
func deadFS(args []string) error {
	device, err := unix.Open("/dev/fuse", unix.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("opening /dev/fuse: %w", err)
	}
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device)
	if err := unix.Mount("deadfs", args[0], "fuse.deadfs", 0, options); err != nil {
		return fmt.Errorf("mounting %s: %w", args[0], err)
	}
	if err := recordHit(args[1], false); err != nil {
		return err
	}
	sleepUntilLifted(args[1])
	return unix.Unmount(args[0], unix.MNT_DETACH)
}

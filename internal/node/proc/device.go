package proc

import (
	"os"
	"path"
	"path/filepath"
)

// Suspended returns, by "major:minor", the block devices on which all I/O waits because a device-mapper device is
// suspended: that device, and those stacked on it. The value is the name of the suspended one. sys is where sysfs is.
func Suspended(sys string) map[string]string {
	held := map[string]string{}
	var hold func(device, name string)
	hold = func(device, name string) {
		dir := path.Join(sys, "class/block", device)
		if number := Text(dir + "/dev"); number != "" && held[number] == "" {
			held[number] = name
			holders, _ := os.ReadDir(dir + "/holders")
			for _, holder := range holders {
				hold(holder.Name(), name)
			}
		}
	}
	devices, _ := filepath.Glob(path.Join(sys, "class/block/dm-*")) // the pattern is valid
	for _, dir := range devices {
		if read(dir+"/dm/suspended") == "1\n" {
			hold(path.Base(dir), Text(dir+"/dm/name"))
		}
	}
	return held
}

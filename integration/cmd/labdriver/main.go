// Labdriver is the lab's CSI or DRA driver, and each program of package plugin. It is apart from labnode, which must
// start at once and so has no gRPC.
package main

import (
	"log"
	"os"
	"runtime"

	"github.com/crilens/crilens/integration/internal/lab/plugin"
)

// A plugin's hang blocks the first thread, as it would in a program that has only one.
func init() { runtime.LockOSThread() }

func main() {
	if run, ok := plugin.Programs[os.Args[0]]; ok {
		if err := run(os.Args[1:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	if len(os.Args) != 4 {
		log.Fatal("usage: labdriver csi|dra NAME KUBELET-ROOT")
	}
	serve := plugin.ServeCSI
	if os.Args[1] == "dra" {
		serve = plugin.ServeDRA
	}
	log.Fatal(serve(os.Args[2], os.Args[3]))
}

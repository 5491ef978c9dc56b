package proc

import (
	"maps"
	"os"
	"testing"
	"testing/fstest"
)

func TestSuspendedDeviceHoldsThoseStackedOnIt(t *testing.T) {
	sys, files := t.TempDir(), fstest.MapFS{}
	for name, text := range map[string]string{
		"dm-0/dev": "254:0", "dm-0/dm/name": "vg-pool", "dm-0/dm/suspended": "1", "dm-0/holders/dm-1": "",
		"dm-1/dev": "254:1", "dm-1/dm/name": "vg-data", "dm-1/dm/suspended": "0",
		"dm-2/dev": "254:2", "dm-2/dm/name": "vg-other", "dm-2/dm/suspended": "0",
	} {
		files["class/block/"+name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	if err := os.CopyFS(sys, files); err != nil {
		t.Fatal(err)
	}
	if got := Suspended(sys); !maps.Equal(got, map[string]string{"254:0": "vg-pool", "254:1": "vg-pool"}) {
		t.Errorf("got %v", got)
	}
}

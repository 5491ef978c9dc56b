package decide

import (
	"testing"
	"time"
)

func TestBypassWarningWaitsForTheCommandThatReroutes(t *testing.T) {
	const kubelet = 7
	var route Route
	began := time.Now()
	for _, c := range []struct {
		after            time.Duration
		rerouting, warns bool
	}{
		{0, false, false},
		{bypassAfter, true, false},
		{time.Minute, true, false},
		{time.Minute + time.Second, false, true},
	} {
		due := route.Follow(kubelet, true, func() bool { return c.rerouting }, nil, began.Add(c.after))
		if warns := len(due) == 1 && due[0].Reason == ProxyBypassed; warns != c.warns {
			t.Errorf("%+v: got %+v", c, due)
		}
	}
}

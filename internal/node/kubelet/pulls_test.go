package kubelet

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestPullLimit(t *testing.T) {
	for _, tc := range []struct {
		file, dropIn, flags string
		want                evidence.PullLimit
	}{
		{want: 1},
		{file: "serializeImagePulls: false", want: evidence.NoPullLimit},
		{file: "maxParallelImagePulls: 1", want: 1},
		{file: "maxParallelImagePulls: 5", want: 5},
		{file: `{"serializeImagePulls": false, "maxParallelImagePulls": 3}`, want: 3},
		{file: "serializeImagePulls: true", dropIn: "serializeImagePulls: false", want: evidence.NoPullLimit},
		{file: "serializeImagePulls: false", dropIn: "maxParallelImagePulls: 2", want: 2},
		{file: "maxParallelImagePulls: 5", dropIn: "maxParallelImagePulls: null", want: evidence.NoPullLimit},
		{file: "serializeImagePulls: true", flags: "--serialize_image_pulls=false", want: evidence.NoPullLimit},
		{dropIn: "serializeImagePulls: false", flags: "--serialize-image-pulls --v=2", want: 1},
		{dropIn: "maxParallelImagePulls: 5", want: evidence.UnknownPullLimit},
		{file: "serializeImagePulls: perhaps", want: evidence.UnknownPullLimit},
		{flags: "--config=missing", want: evidence.UnknownPullLimit},
	} {
		dir := t.TempDir()
		write(t, filepath.Join(dir, "config"), tc.file)
		write(t, filepath.Join(dir, "d/10.conf"), tc.dropIn)
		if got := ReadSettings(strings.Fields("--config=config --config-dir=d "+tc.flags), dir).PullLimit; got != tc.want {
			t.Errorf("%+v: got %d", tc, got)
		}
	}
}

package kubelet

import (
	"strconv"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// pullSettings are the keys that limit pulls; nil where no file or flag has set them. Each file is decoded over the last,
// so a missing key keeps its value and a null resets it, as in the kubelet.
type pullSettings struct {
	Serialize   *bool  `yaml:"serializeImagePulls"`
	MaxParallel *int32 `yaml:"maxParallelImagePulls"`
	invalid     bool
}

// setDefaults does as the kubelet does after its config file, and again after the drop-ins.
func (p *pullSettings) setDefaults() {
	if p.Serialize == nil {
		p.Serialize = new(p.MaxParallel == nil || *p.MaxParallel < 2)
	}
}

// applyFlags reads --serialize-image-pulls, which as a boolean flag never takes the next argument for its value.
// maxParallelImagePulls has no flag.
func (p *pullSettings) applyFlags(args []string) {
	for _, arg := range args {
		if key, value, inline := strings.Cut(arg, "="); isFlag(key, "serialize-image-pulls") {
			serialize, err := strconv.ParseBool(value)
			p.Serialize, p.invalid = new(serialize || !inline), p.invalid || inline && err != nil
		}
	}
}

func (p *pullSettings) limit() evidence.PullLimit {
	p.setDefaults()
	switch {
	case p.invalid, p.MaxParallel != nil && (*p.MaxParallel < 1 || *p.Serialize && *p.MaxParallel > 1):
		return evidence.UnknownPullLimit // no kubelet starts with these, so the running one has others
	case *p.Serialize:
		return 1
	case p.MaxParallel == nil:
		return evidence.NoPullLimit
	}
	return evidence.PullLimit(*p.MaxParallel)
}

package kubelet

import (
	"errors"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// pullKeys are the keys of one config file that limit pulls. A node tells a missing key from a null, with which a
// drop-in takes back an earlier value.
type pullKeys struct {
	Serialize   yaml.Node `yaml:"serializeImagePulls"`
	MaxParallel yaml.Node `yaml:"maxParallelImagePulls"`
}

// pullSettings are those keys over all files and flags; nil where none has set them.
type pullSettings struct {
	serialize   *bool
	maxParallel *int32
	invalid     bool
}

func (p *pullSettings) merge(file pullKeys) {
	if errors.Join(override(&p.serialize, file.Serialize), override(&p.maxParallel, file.MaxParallel)) != nil {
		p.invalid = true
	}
}

func override[T any](setting **T, with yaml.Node) error {
	if with.IsZero() {
		return nil
	}
	*setting = nil
	return with.Decode(setting)
}

// setDefaults does as the kubelet does after its config file, and again after the drop-ins.
func (p *pullSettings) setDefaults() {
	if p.serialize == nil {
		p.serialize = new(p.maxParallel == nil || *p.maxParallel < 2)
	}
}

// applyFlags reads --serialize-image-pulls, which as a boolean flag never takes the next argument for its value.
// maxParallelImagePulls has no flag.
func (p *pullSettings) applyFlags(args []string) {
	for _, arg := range args {
		if key, value, inline := strings.Cut(arg, "="); isFlag(key, "serialize-image-pulls") {
			serialize, err := strconv.ParseBool(value)
			p.serialize, p.invalid = new(serialize || !inline), p.invalid || inline && err != nil
		}
	}
}

func (p *pullSettings) limit() evidence.PullLimit {
	p.setDefaults()
	switch {
	case p.invalid, p.maxParallel != nil && (*p.maxParallel < 1 || *p.serialize && *p.maxParallel > 1):
		return evidence.UnknownPullLimit // no kubelet starts with these, so the running one has others
	case *p.serialize:
		return 1
	case p.maxParallel == nil:
		return evidence.NoPullLimit
	}
	return evidence.PullLimit(*p.maxParallel)
}

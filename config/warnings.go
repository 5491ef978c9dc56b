package config

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/validate/content"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// defaultRequestTimeout is the kubelet's default for runtimeRequestTimeout.
	defaultRequestTimeout = 2 * time.Minute
	// minPullStall is the shortest silence that tells a stalled download from a slow one.
	minPullStall = 30 * time.Second
)

// Warnings lists the settings that are valid, but are likely to do harm or cannot work as meant.
func (c *Config) Warnings() []string { return c.WarningsFor(0) }

// WarningsFor is Warnings for a kubelet with that runtimeRequestTimeout. Zero means that it is not known.
func (c *Config) WarningsFor(requestTimeout time.Duration) []string {
	general := c.policy.warnings(requestTimeout)
	all := slices.Concat(c.blanks, general)
	for i, o := range c.overrides {
		for _, w := range slices.Concat(o.Match.hiddenBy(c.overrides[:i]), o.warnings(), o.policy.warnings(requestTimeout)) {
			if !slices.Contains(general, w) {
				all = append(all, fmt.Sprintf("overrides[%d]: %s", i, w))
			}
		}
	}
	if strings.Contains(c.Tracing.Endpoint, "?") {
		all = append(all, "tracing.endpoint: its query is not sent to the collector; put credentials in OTEL_EXPORTER_OTLP_HEADERS")
	}
	return all
}

func (p *Policy) warnings(requestTimeout time.Duration) []string {
	var found []string
	for _, name := range slices.Sorted(maps.Keys(p.deadlines)) {
		deadline, ok := p.Deadline(string(name))
		if !ok {
			continue
		}
		subject := fmt.Sprintf("the deadline of %s (%s)", name, safetext.Duration(deadline))
		if name == step.StartContainer {
			found = append(found, "a deadline on StartContainer fails a pod with restartPolicy: Never for good")
		}
		if budget, ok := p.Budget(string(name)); ok && deadline < budget {
			found = append(found, fmt.Sprintf(
				"%s is below its budget (%s), so it is cut before it is reported as slow", subject, safetext.Duration(budget)))
		}
		if why := kubeletEndsFirst(name, deadline, requestTimeout); why != "" {
			found = append(found, subject+" is never reached"+why)
		}
		if name == step.PullImage && p.PullStall >= deadline {
			found = append(found, fmt.Sprintf("pullStall (%s) is never reached: %s cuts the pull first", safetext.Duration(p.PullStall), subject))
		}
	}
	if p.PullStall > 0 && p.PullStall < minPullStall {
		found = append(found, fmt.Sprintf(
			"pullStall (%s) is too short to tell a stalled pull from a slow one: progress shows in steps of 1 MiB, "+
				"so a healthy download below %.0f KiB/s can be cut; use %s or more",
			safetext.Duration(p.PullStall), 1024/p.PullStall.Seconds(), safetext.Duration(minPullStall)))
	}
	return found
}

// kubeletEndsFirst explains that the kubelet's own timeout comes before the deadline, or returns "" if it does not.
// For StopContainer, both count from the end of the grace period.
func kubeletEndsFirst(name step.Name, deadline, requestTimeout time.Duration) string {
	limit, source := cmp.Or(requestTimeout, defaultRequestTimeout), "its runtimeRequestTimeout"
	switch name {
	case step.PullImage, step.PostStartHook:
		return ""
	case step.RunPodSandbox:
		limit, source = 2*limit, "twice "+source
	}
	switch {
	case deadline < limit:
		return ""
	case requestTimeout == 0:
		return fmt.Sprintf(" unless the kubelet's runtimeRequestTimeout was raised: by default it ends the call after %s", safetext.Duration(limit))
	}
	return fmt.Sprintf(": the kubelet ends the call after %s, %s", safetext.Duration(limit), source)
}

// warnings lists the parts of an override that can apply to no pod.
func (o override) warnings() []string {
	var found []string
	if handler := o.Match.RuntimeHandler; handler != "" && len(content.IsDNS1123Label(handler)) > 0 {
		found = append(found, fmt.Sprintf("it matches no pod: a runtime handler has only small letters, digits and dashes, unlike %s", quote(handler)))
	}
	for _, key := range slices.Sorted(maps.Keys(o.Match.Labels)) {
		if value := o.Match.Labels[key]; len(content.IsLabelValue(value)) > 0 {
			found = append(found, fmt.Sprintf("it matches no pod: labels are compared exactly, and %s cannot have the value %s", quote(key), quote(value)))
		}
	}
	for _, name := range nodeCalls {
		if _, set := o.Changes.Budgets[name]; set {
			found = append(found, fmt.Sprintf("its budget for %s has no effect: that call belongs to no pod, so set it at the top of the file", name))
		}
	}
	return found
}

// hiddenBy warns if the earlier overrides are certain to take every pod that m selects.
func (m *match) hiddenBy(earlier []override) []string {
	patterns := m.Namespaces
	if patterns == nil {
		patterns = []string{"*"}
	}
	var hiding []string
	for _, pattern := range patterns {
		i := slices.IndexFunc(earlier, func(o override) bool { return o.Match.covers(m, pattern) })
		if i < 0 {
			return nil
		}
		if name := fmt.Sprintf("overrides[%d]", i); !slices.Contains(hiding, name) {
			hiding = append(hiding, name)
		}
	}
	return []string{"it never applies: the first match wins, and all its pods match " + strings.Join(hiding, " or ") + "; move it up"}
}

// covers reports whether m selects every pod that other selects in the namespaces that fit pattern.
func (m *match) covers(other *match, pattern string) bool {
	if !m.selectsInAnyNamespace(Pod{RuntimeHandler: other.RuntimeHandler, Labels: other.Labels}) {
		return false
	}
	return m.Namespaces == nil || slices.ContainsFunc(m.Namespaces, func(wide string) bool {
		// One pattern is matched against the text of the other. That is sound if only a star can match a wildcard.
		sound := !strings.ContainsAny(pattern, "*?[") || !strings.ContainsAny(wide, "?[") && !strings.Contains(pattern, "[")
		fits, _ := path.Match(wide, pattern)
		return wide == "*" || wide == pattern || sound && fits
	})
}

package config

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// Marshal writes c out in full, defaults included, as YAML that Parse reads back to an equal Config.
func (c *Config) Marshal() []byte {
	var w writer
	for _, s := range c.settings() {
		if s.key != "" {
			w.text("", s.key, *s.value, s.unset)
		}
	}
	w.line("tracing:")
	w.text("  ", "endpoint", c.Tracing.Endpoint, "the OTEL_* variables, or else off")
	w.text("  ", "protocol", c.Tracing.Protocol, "the OTEL_* variables, or else what the endpoint suggests")
	w.line("events:")
	w.line("  pod: %t", c.Events.Pod)
	w.line("  node: %t", c.Events.Node)
	w.line("  nodeCondition: %t", c.Events.NodeCondition)
	p := c.policy
	w.changes("", changes{p.budgets, p.deadlines, &p.PullStall, &p.CancelOnDelete, &p.ReportOnly})
	if len(c.overrides) > 0 {
		w.line("overrides:")
	}
	for _, o := range c.overrides {
		w.match(o.match)
		w.changes("    ", o.changes)
	}
	return w.Bytes()
}

// A writer emits YAML. All text has passed plainText, and for printable text Go's quoting is also YAML's.
type writer struct{ bytes.Buffer }

func (w *writer) line(format string, args ...any) {
	// Past the limit the text is of no use, and aliases could make it a thousand times as long.
	if w.Len() <= maxFileSize {
		fmt.Fprintf(w, format+"\n", args...)
	}
}

func (w *writer) text(indent, key, value, unset string) {
	if value == "" {
		w.line(`%s%s: ""  # %s`, indent, key, unset)
	} else {
		w.line("%s%s: %s", indent, key, strconv.Quote(value))
	}
}

func (w *writer) match(m match) {
	w.line("  - match:")
	if m.namespaces != nil {
		w.line("      namespaces:")
	}
	for _, pattern := range m.namespaces {
		w.line("        - %q", pattern)
	}
	if m.runtimeHandler != "" {
		w.line("      runtimeHandler: %q", m.runtimeHandler)
	}
	if m.labels != nil {
		w.line("      labels:")
	}
	for _, key := range slices.Sorted(maps.Keys(m.labels)) {
		w.line("        %q: %q", key, m.labels[key])
	}
}

func (w *writer) changes(indent string, c changes) {
	w.limits(indent, "budgets", c.budgets)
	if len(c.deadlines) == 0 && c.pullStall == nil && c.cancelOnDelete == nil && c.reportOnly == nil {
		return
	}
	w.line("%senforce:", indent)
	if c.reportOnly != nil {
		w.line("%s  reportOnly: %t", indent, *c.reportOnly)
	}
	w.limits(indent+"  ", "deadlines", c.deadlines)
	if c.pullStall != nil {
		w.line("%s  pullStall: %s", indent, formatLimit(*c.pullStall))
	}
	if c.cancelOnDelete != nil {
		w.line("%s  cancelOnDelete: %t", indent, *c.cancelOnDelete)
	}
}

func (w *writer) limits(indent, key string, l limits) {
	if len(l) > 0 {
		w.line("%s%s:", indent, key)
	}
	for _, name := range slices.Sorted(maps.Keys(l)) {
		w.line("%s  %s: %s", indent, name, formatLimit(l[name]))
	}
}

package config

import (
	"bytes"
	"io"

	"go.yaml.in/yaml/v3"
)

// Marshal writes c out in full, defaults included, as YAML that Parse reads back to the same settings.
func (c *Config) Marshal() []byte {
	var out limitedBuffer
	for _, s := range c.settings() {
		if s.key != "" {
			out.section(s.key, quoted(*s.value, s.unset))
		}
	}
	out.section("tracing", struct{ Endpoint, Protocol *yaml.Node }{
		quoted(c.Tracing.Endpoint, "the OTEL_* variables, or else off"),
		quoted(c.Tracing.Protocol, "the OTEL_* variables, or else what the endpoint suggests"),
	})
	out.section("events", c.Events)
	out.section("probes", c.Probes)
	out.section("history", map[string]string{"maxSize": formatSize(c.History.MaxSize)})
	p := c.policy
	out.section("budgets", p.budgets)
	out.section("enforce", enforce{&p.ReportOnly, p.deadlines, new(limit(p.PullStall)), &p.CancelOnDelete})
	if len(c.overrides) > 0 {
		out.section("overrides", c.overrides)
	}
	return out.Bytes()
}

// quoted returns value in double quotes. If it is empty, unset follows as a comment that says what applies instead.
func quoted(value, unset string) *yaml.Node {
	n := &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: value}
	if value == "" {
		n.LineComment = unset
	}
	return n
}

// A limitedBuffer refuses writes once it is past maxFileSize, since aliases can expand a small file to a huge one.
type limitedBuffer struct{ bytes.Buffer }

func (b *limitedBuffer) Write(p []byte) (int, error) {
	if b.Len() > maxFileSize {
		return 0, io.ErrShortWrite
	}
	return b.Buffer.Write(p)
}

// section appends one top-level key. It fails only on a full buffer, which decode detects by the length.
func (b *limitedBuffer) section(key string, value any) {
	encoder := yaml.NewEncoder(b)
	encoder.SetIndent(2)
	if encoder.Encode(map[string]any{key: value}) == nil {
		_ = encoder.Close()
	}
}

package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// maxItems bounds every list and map, since aliases let a small file repeat a large one many times.
	maxItems  = 256
	maxErrors = 10
	// maxLabelKey is a prefix of 253 bytes, a slash and a name of 63.
	maxLabelKey = 317
)

// nodeCalls belong to no pod, and the node is Ready only while they succeed.
var nodeCalls = []step.Name{"Status", "Version", "ListContainers", step.ListPodSandbox, "StreamContainers", "StreamPodSandboxes"}

// A decoder walks the YAML tree itself, so that each mistake is reported with its line and its key.
type decoder struct {
	file   string
	errs   []error
	blanks []string
}

// A value is a node and the keys that lead to it.
type value struct {
	*yaml.Node
	path string
}

func (v value) child(n *yaml.Node, suffix string) value {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	return value{n, strings.TrimPrefix(v.path+suffix, ".")}
}

func (v value) null() bool { return v.ShortTag() == "!!null" }

// fields says what to do with each key of a mapping.
type fields map[string]func(value)

func decode(name string, data []byte) (*Config, error) {
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s: larger than the limit of 1 MiB", name)
	}
	root, err := document(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %s", name, safetext.Message(strings.TrimPrefix(err.Error(), "yaml: ")))
	}
	c, d := Default(), &decoder{file: name}
	if root != nil {
		d.config(value{Node: root}, c)
	}
	if len(d.errs) > 0 {
		return nil, errors.Join(d.errs...)
	}
	if len(c.Marshal()) > maxFileSize {
		return nil, fmt.Errorf("%s: larger than the limit of 1 MiB once it is written out in full", name)
	}
	return c, nil
}

// document returns the one YAML document in data that is not empty, or nil.
func document(data []byte) (*yaml.Node, error) {
	var root *yaml.Node
	for stream := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var doc yaml.Node
		switch err := stream.Decode(&doc); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%w%s", err, pasteHint(data))
		case len(doc.Content) == 0 || doc.Content[0].ShortTag() == "!!null":
		case root != nil:
			return nil, fmt.Errorf("line %d: a second YAML document; the configuration is one", doc.Content[0].Line)
		default:
			root = doc.Content[0]
		}
	}
}

// pasteHint points out the tabs, fences and no-break spaces that pasting leaves, which the parser's errors do not name.
func pasteHint(data []byte) string {
	number := 0
	for line := range bytes.Lines(data) {
		number++
		switch {
		case bytes.HasPrefix(bytes.TrimLeft(line, " "), []byte("\t")):
			return fmt.Sprintf("; line %d is indented with a tab, and YAML wants spaces", number)
		case bytes.HasPrefix(line, []byte("```")):
			return fmt.Sprintf("; line %d is a Markdown fence", number)
		case bytes.ContainsRune(line, '\u00a0'):
			return fmt.Sprintf("; line %d has a no-break space, and YAML wants a plain one", number)
		}
	}
	return ""
}

func (d *decoder) config(root value, c *Config) {
	var general changes
	top := d.changes(&general)
	top["events"] = d.switches(&c.Events)
	top["probes"] = d.switches(&c.Probes)
	top["metricsWorkloads"] = func(v value) { c.MetricsWorkloads = read(d, v, parseWorkloads) }
	top["history"] = d.section(fields{"maxSize": func(v value) { c.History.MaxSize = read(d, v, parseHistorySize) }})
	top["tracing"] = d.section(fields{
		"endpoint": d.text(&c.Tracing.Endpoint, collectorAddress),
		"protocol": d.text(&c.Tracing.Protocol, otlpProtocol),
	})
	top["overrides"] = func(v value) {
		d.items(v, func(v value) { c.overrides = append(c.overrides, d.override(v)) })
	}
	for _, s := range c.settings() {
		if s.key != "" {
			top[s.key] = d.text(s.value, s.check)
		}
	}
	d.keys(root, top, "key")
	c.blanks = d.blanks

	c.policy = c.policy.with(general)
	for i := range c.overrides {
		c.overrides[i].policy = c.policy.with(c.overrides[i].Changes)
	}
}

// section reads a mapping with these keys.
func (d *decoder) section(known fields) func(value) {
	return func(v value) { d.keys(v, known, "key") }
}

// switches reads a section into a struct of booleans, whose tags are the keys.
func (d *decoder) switches(dst any) func(value) {
	known := fields{}
	for field, to := range reflect.ValueOf(dst).Elem().Fields() {
		known[field.Tag.Get("yaml")] = func(v value) { to.SetBool(read(d, v, parseBool)) }
	}
	return d.section(known)
}

// changes has the keys that the top of the file and an override share.
func (d *decoder) changes(c *changes) fields {
	return fields{
		"budgets": func(v value) { c.Budgets = d.limits(v, noBudget) },
		"enforce": d.section(fields{
			"deadlines":      func(v value) { c.Enforce.Deadlines = d.limits(v, noDeadline) },
			"pullStall":      func(v value) { c.Enforce.PullStall = new(read(d, v, parseLimit)) },
			"cancelOnDelete": func(v value) { c.Enforce.CancelOnDelete = new(read(d, v, parseBool)) },
			"reportOnly":     func(v value) { c.Enforce.ReportOnly = new(read(d, v, parseBool)) },
		}),
	}
}

func (d *decoder) override(v value) override {
	var o override
	before, known := len(d.errs), d.changes(&o.Changes)
	known["match"] = func(v value) { o.Match = d.match(v) }
	d.keys(v, known, "key")
	if m := o.Match; len(d.errs) == before && m.Namespaces == nil && m.RuntimeHandler == "" && m.Labels == nil {
		d.fail(v, "an override needs a match on namespaces, runtimeHandler or labels")
	}
	return o
}

func (d *decoder) match(v value) match {
	var m match
	namespace := func(v value) {
		pattern := d.scalar(v)
		// Names of namespaces have no capitals, commas or spaces, so such a pattern would silently match nothing.
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" || len(pattern) > safetext.MaxName ||
			strings.Trim(pattern, "abcdefghijklmnopqrstuvwxyz0123456789-*?[]^") != "" {
			d.fail(v, "%s is not the name of one namespace, or a pattern such as \"ci-*\"", quote(pattern))
		}
		m.Namespaces = append(m.Namespaces, pattern)
	}
	d.keys(v, fields{
		"runtimeHandler": func(v value) {
			if m.RuntimeHandler = d.scalar(v); m.RuntimeHandler == "" {
				d.blank(v, "it is empty, so it matches every handler, not just the default one")
			}
		},
		"namespaces": func(v value) {
			switch {
			case v.Kind == yaml.ScalarNode:
				namespace(v)
			case v.Kind == yaml.SequenceNode && len(v.Content) == 0:
				d.fail(v, "the list is empty; name a namespace, or leave the key out")
			default:
				d.items(v, namespace)
			}
		},
		"labels": func(v value) {
			d.pairs(v, func(key, val value) {
				name := d.scalar(key)
				if name == "" || len(name) > maxLabelKey {
					d.fail(key, "%s is not the name of a label", quote(name))
				} else if _, twice := m.Labels[name]; twice {
					d.fail(key, "%s is given twice", quote(name))
				}
				if m.Labels == nil {
					m.Labels = map[string]string{}
				}
				m.Labels[name] = d.scalar(val)
				if val.null() {
					d.blank(val, "it has no value; that does not match every pod with the label, only those where it is "+quote(val.Value))
				}
			})
		},
	}, "key")
	return m
}

// limits reads a duration per step. refuse gives the reason why a step cannot have this kind of limit, if it cannot.
func (d *decoder) limits(v value, refuse func(step.Name) string) limits {
	var found limits
	known := fields{}
	for _, name := range append(step.Known(), defaultCall) {
		known[string(name)] = func(v value) {
			if why := refuse(name); why != "" {
				d.fail(v, "%s", why)
				return
			}
			if found == nil {
				found = limits{}
			}
			found[name] = read(d, v, parseLimit)
		}
	}
	d.keys(v, known, "step")
	return found
}

func noBudget(name step.Name) string {
	if name.Is(step.Endless) {
		return "an event stream is meant never to end, so it has no budget"
	}
	return ""
}

func noDeadline(name step.Name) string {
	why := name.Row().NoDeadline
	switch {
	case why != "":
	case name.Is(step.Lifecycle):
		return ""
	case name == defaultCall:
		why = "it covers calls such as Status, and cutting that makes the node NotReady"
	case slices.Contains(nodeCalls, name):
		why = "cutting it makes the node NotReady"
	default:
		why = "crilens cuts only the calls that start or stop a pod"
	}
	return "cannot have a deadline: " + why
}

// keys hands each value of a mapping to its field. Letter case does not matter, and a key with no value is absent.
func (d *decoder) keys(v value, known fields, noun string) {
	names := slices.Sorted(maps.Keys(known))
	lines := map[string]int{}
	d.pairs(v, func(key, val value) {
		i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, key.Value) })
		if i < 0 {
			if best, near := nearest(key.Value, names); near {
				d.fail(key, "unknown %s %s; did you mean %s?", noun, quote(key.Value), best)
			} else if noun == "key" {
				d.fail(key, "unknown key %s; the keys here are %s", quote(key.Value), strings.Join(names, ", "))
			} else {
				d.fail(key, "unknown step %s; a step is a CRI method, or one of the budgets that \"crilens config\" prints", quote(key.Value))
			}
			return
		}
		if line, twice := lines[names[i]]; twice {
			d.fail(key, "%s is already set on line %d", names[i], line)
			return
		}
		lines[names[i]] = key.Line
		switch name := names[i]; {
		case !val.null():
			known[name](val)
		case v.path == "" && slices.Contains([]string{"budgets", "enforce", "events", "history", "overrides", "probes", "tracing"}, name):
			// A section whose lines are all commented out means what it says.
		case name == "reportOnly" || name == "cancelOnDelete" || strings.EqualFold(v.path, "events") || strings.EqualFold(v.path, "probes"):
			d.blank(val, "it has no value, so it is ignored; write true or false")
		default:
			d.blank(val, "it has no value, so it is ignored")
		}
	})
}

func (d *decoder) pairs(v value, each func(key, val value)) {
	if !d.collection(v, yaml.MappingNode, 2*maxItems, `"key: value" pairs`) {
		return
	}
	for pair := range slices.Chunk(v.Content, 2) {
		key := v.child(pair[0], "")
		if key.ShortTag() == "!!merge" {
			d.fail(key, "YAML merge keys are not supported; an override inherits what it does not mention")
			continue
		}
		each(key, v.child(pair[1], "."+safetext.Line(key.Value, 80)))
	}
}

func (d *decoder) items(v value, each func(value)) {
	if d.collection(v, yaml.SequenceNode, maxItems, "a list") {
		for i, n := range v.Content {
			each(v.child(n, fmt.Sprintf("[%d]", i)))
		}
	}
}

func (d *decoder) collection(v value, kind yaml.Kind, maxNodes int, want string) bool {
	switch {
	case len(d.errs) >= maxErrors:
	case v.Kind != kind && v.Kind == yaml.ScalarNode:
		d.fail(v, "expected %s, found %s", want, quote(v.Value))
	case v.Kind != kind:
		d.fail(v, "expected %s", want)
	case len(v.Content) > maxNodes:
		d.fail(v, "more than %d entries", maxItems)
	default:
		return true
	}
	return false
}

func (d *decoder) scalar(v value) string { return read(d, v, plainText) }

// text reads a value into dst. An empty one leaves the default, so that a template may fill in nothing.
func (d *decoder) text(dst *string, valid check) func(value) {
	return func(v value) {
		if d.scalar(v) != "" {
			*dst = read(d, v, valid)
		}
	}
}

func read[T any](d *decoder, v value, parse func(string) (T, error)) (parsed T) {
	if v.Kind != yaml.ScalarNode {
		d.fail(v, "expected a single value")
		return parsed
	}
	s, err := plainText(v.Value)
	if err == nil {
		parsed, err = parse(s)
	}
	if err != nil {
		d.fail(v, "%v", err)
	}
	return parsed
}

func (d *decoder) fail(v value, format string, args ...any) {
	if len(d.errs) < maxErrors {
		d.errs = append(d.errs, fmt.Errorf("%s: %s", d.place(v), fmt.Sprintf(format, args...)))
	}
}

// blank warns of a key that was left empty.
func (d *decoder) blank(v value, effect string) {
	if len(d.blanks) < maxErrors {
		d.blanks = append(d.blanks, d.place(v)+": "+effect)
	}
}

func (d *decoder) place(v value) string {
	return strings.TrimSuffix(fmt.Sprintf("%s:%d: %s", d.file, v.Line, v.path), ": ")
}

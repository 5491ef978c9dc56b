package markdown

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
	"pgregory.net/rapid"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// fill gives v one of everything, and each string the text for its path, such as ".Pods.Pod.Cause.Summary".
func fill(v reflect.Value, path string, textFor func(path string, v reflect.Value) string) {
	switch v.Kind() {
	case reflect.String:
		v.SetString(textFor(path, v))
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem(), path, textFor)
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), path, textFor)
	case reflect.Struct:
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.IsExported() {
				fill(v.Field(i), path+"."+field.Name, textFor)
			}
		}
	}
}

func filled(textFor func(path string, v reflect.Value) string) (r Report) {
	fill(reflect.ValueOf(&r).Elem(), "", textFor)
	return r
}

// outline is the document as GitHub's dialect parses it, without the content of code blocks.
func outline(document string) (nodes []string) {
	source := []byte(document)
	root := goldmark.New(goldmark.WithExtensions(extension.GFM)).Parser().Parse(text.NewReader(source))
	_ = ast.Walk(root, func(n ast.Node, entering bool) (ast.WalkStatus, error) {
		if t, ok := n.(*ast.Text); ok && entering {
			nodes = append(nodes, string(t.Value(source)))
		} else if entering {
			nodes = append(nodes, n.Kind().String())
		}
		return ast.WalkContinue, nil
	})
	return nodes
}

func TestTextFromTheNodeStaysText(t *testing.T) {
	want := outline(filled(func(string, reflect.Value) string { return "x" }).Markdown())
	markup := rapid.SliceOfN(rapid.SampledFrom([]string{
		"\n", "\n\n", "\r", "\r\n", "\t", " ", "\u2028", "\x00", "\x1b[2J", "\xff", "```", "~~~", strings.Repeat("`", 300), "# ", "- ", "> ", "===",
		"|a|b|", "<script>", "</pre>", "<!--", "![x](https://example.com/x)", "[x]: y", "@someone", "*", `\`,
	}), 0, 6)
	rapid.Check(t, func(t *rapid.T) {
		document := filled(func(path string, _ reflect.Value) string {
			return strings.Join(markup.Draw(t, path), "") + "x"
		}).Markdown()
		if got := outline(document); !slices.Equal(got, want) {
			t.Fatalf("the structure is %q, want %q:\n%s", got, want, document)
		}
		for line := range strings.SplitSeq(document, "\n") {
			if safetext.Line(line, len(line)) != line {
				t.Fatalf("%q is not safe in a terminal", line)
			}
		}
	})
}

func TestAnonymizeReachesEveryField(t *testing.T) {
	const name = "ledger-zq7x"
	// Versions, functions and IDs stay, as do the fields with a type of their own, which hold crilens's own words.
	stays := func(path string, v reflect.Value) bool {
		return v.Type() != reflect.TypeFor[string]() ||
			slices.ContainsFunc([]string{".Platform.", ".Stacks.", ".UID", ".TraceID", ".Progress.Unit"}, func(part string) bool { return strings.Contains(path, part) })
	}
	var paths []string
	filled(func(path string, v reflect.Value) string {
		if !stays(path, v) {
			paths = append(paths, path)
		}
		return ""
	})
	if !slices.Contains(paths, ".Pods.Pod.Cause.Evidence.Text") {
		t.Fatalf("the fields were not found: %q", paths)
	}
	for _, path := range paths {
		var field reflect.Value
		r := new(Report)
		fill(reflect.ValueOf(r).Elem(), "", func(at string, v reflect.Value) string {
			if at != path {
				return ""
			}
			field = v
			return name
		})
		r.Anonymize(Known{Pods: []view.PodRef{{Namespace: "hr", Name: name}}})
		if got := field.String(); got != "POD-1" && got != "NODE-1" && got != "NAMESPACE-1" {
			t.Errorf("%s became %q", path, got)
		}
	}
}

func TestAliasesAreTheSameInEverySection(t *testing.T) {
	// The terminal breaks a word of this length across lines.
	ref := view.PodRef{Namespace: "payroll", Name: "ledger" + strings.Repeat("-zq7x", 20), UID: "uid"}
	header := view.Header{Node: "worker7"}
	pod := func() view.Pod {
		return view.Pod{Ref: ref, Cause: &view.Cause{Code: "pull-stalled", Summary: ref.Name + " waits for 10.1.2.3 and acme/till:2"}}
	}
	r := Report{
		Doctor: "ok  API server  reached as node worker7 at 10.1.2.3\n", Status: &view.Status{Header: header, Pods: []view.Pod{pod()}},
		Pods: []view.Explanation{{Header: header, Pod: pod()}}, History: &view.History{Header: header, Steps: []view.SlowStep{{Ref: ref}}},
	}
	r.Anonymize(Known{Images: []string{"acme/till:2"}})
	document := r.Markdown()
	for want, times := range map[string]int{"NAMESPACE-1/POD-1": 5, "NODE-1": 3, "POD-1 waits for IP-1 and IMAGE-1:TAG-1": 2, "at IP-1": 1, "zq7x": 0, "-2": 0} {
		if got := strings.Count(document, want); got != times {
			t.Errorf("%q occurs %d times, want %d:\n%s", want, got, times, document)
		}
	}
}

func TestStacksAreGroupedAndBounded(t *testing.T) {
	s := Stacks{Of: evidence.ProcessRef{PID: 9, Name: "kubelet"}}
	add := func(functions ...string) {
		g := evidence.Goroutine{ID: uint64(len(s.Goroutines) + 1), Wait: "select"}
		for _, function := range functions {
			g.Frames = append(g.Frames, evidence.Frame{Function: function})
		}
		s.Goroutines = append(s.Goroutines, g)
	}
	for range 7 {
		add("runtime.gopark", "k8s.io/csi.stage", "k8s.io/kubelet.sync")
	}
	for i := range maxStacks {
		add(fmt.Sprint("main.idle", i))
	}
	var out strings.Builder
	s.write(&out)
	const start = "kubelet (9): 407 goroutines wait, with 401 distinct stacks\n\ngoroutine 1, 2, 3, 4, 5 and 2 more [select]\n  csi.stage\n  kubelet.sync\n"
	if got := out.String(); !strings.HasPrefix(got, start) || !strings.HasSuffix(got, "\nshallower stacks left out: 1\n") {
		t.Errorf("got:\n%s", got)
	}
}

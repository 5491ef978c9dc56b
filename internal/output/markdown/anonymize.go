package markdown

import (
	"reflect"
	"strings"

	"github.com/crilens/crilens/internal/text/anonymize"
	"github.com/crilens/crilens/internal/view"
)

// Known are names on the node, which the report may mention in passing.
type Known struct {
	Pods          []view.PodRef
	Nodes, Images []string
}

// Anonymize replaces names and addresses in the report, and in the answers that it points at. It works on the answers
// and not on the document, in which a name may be shortened or broken across lines.
func (r *Report) Anonymize(known Known) {
	names := anonymize.New()
	all := r.fields()
	for _, ref := range all.pods {
		known.Pods = append(known.Pods, *ref)
	}
	for _, node := range all.nodes {
		known.Nodes = append(known.Nodes, *node)
	}
	// Where one text is the name of several things, the first that is added gives it its alias.
	for _, node := range known.Nodes {
		names.AddNode(node)
	}
	for _, pod := range known.Pods {
		names.AddPod(pod.Namespace, pod.Name)
	}
	for _, image := range known.Images {
		names.AddImage(image)
	}
	for _, text := range all.texts {
		for line := range strings.SplitSeq(*text, "\n") {
			names.Learn(line)
		}
	}
	for _, pod := range known.Pods {
		names.AddWorkloadOf(pod.Name)
	}

	for _, node := range all.nodes {
		*node = names.Node(*node)
	}
	for _, ref := range all.pods {
		ref.Namespace, ref.Name = names.Pod(ref.Namespace, ref.Name)
	}
	for _, text := range all.texts {
		lines := strings.Split(*text, "\n")
		for i, line := range lines {
			lines[i] = names.Replace(line)
		}
		*text = strings.Join(lines, "\n")
	}
	r.anonymized = true
}

// fields points at each field of a report that can hold a name.
type fields struct {
	pods         []*view.PodRef
	nodes, texts []*string
}

// fields begins with the pods that the report is about, which thus get the first aliases.
func (r *Report) fields() (f fields) {
	for _, part := range []any{r.Pods, r.Status, r.History, &r.Doctor, r.Missing} {
		f.add(reflect.ValueOf(part), "")
	}
	return f
}

// add takes every plain string but IDs and units of measure, so that no new field can be forgotten. A string with a type of its
// own holds crilens's own words.
func (f *fields) add(v reflect.Value, name string) {
	switch isText := v.Type() == reflect.TypeFor[string](); {
	case name == "TraceID":
	case v.Type() == reflect.TypeFor[view.Progress]():
		f.texts = append(f.texts, &v.Addr().Interface().(*view.Progress).Phase)
	case isText && name == "Node":
		f.nodes = append(f.nodes, v.Addr().Interface().(*string))
	case isText:
		f.texts = append(f.texts, v.Addr().Interface().(*string))
	case v.Type() == reflect.TypeFor[view.PodRef]():
		f.pods = append(f.pods, v.Addr().Interface().(*view.PodRef))
	case v.Kind() == reflect.Pointer && !v.IsNil():
		f.add(v.Elem(), name)
	case v.Kind() == reflect.Slice:
		for i := range v.Len() {
			f.add(v.Index(i), name)
		}
	case v.Kind() == reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() {
				f.add(value, field.Name)
			}
		}
	}
}

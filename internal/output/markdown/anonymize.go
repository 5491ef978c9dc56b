package markdown

import (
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

// fields points at each field of a report that can hold a name. A test fails for one that is forgotten.
type fields struct {
	pods         []*view.PodRef
	nodes, texts []*string
}

func (r *Report) fields() (f fields) {
	for i := range r.Pods {
		f.header(&r.Pods[i].Header)
		f.pod(&r.Pods[i].Pod)
		f.slowSteps(r.Pods[i].History)
	}
	if r.Status != nil {
		f.header(&r.Status.Header)
		for i := range r.Status.Pods {
			f.pod(&r.Status.Pods[i])
		}
		for i, c := range r.Status.NodeCauses {
			f.cause(&r.Status.NodeCauses[i].Cause)
			for j := range c.Pods {
				f.pods = append(f.pods, &c.Pods[j])
			}
		}
	}
	if r.History != nil {
		f.header(&r.History.Header)
		f.slowSteps(r.History.Steps)
	}
	f.text(&r.Doctor)
	for i := range r.Missing {
		f.text(&r.Missing[i].What, &r.Missing[i].Why)
	}
	return f
}

func (f *fields) text(texts ...*string) { f.texts = append(f.texts, texts...) }

func (f *fields) header(h *view.Header) {
	f.nodes = append(f.nodes, &h.Node)
	for i := range h.Notes {
		f.text(&h.Notes[i])
	}
}

func (f *fields) pod(p *view.Pod) {
	f.pods = append(f.pods, &p.Ref)
	f.text(&p.Container, &p.Doing)
	if p.Cause != nil {
		f.cause(p.Cause)
	}
	if p.Progress != nil {
		f.text(&p.Progress.Phase)
	}
	f.facts(p.Seen)
	for i := range p.Timeline {
		f.text(&p.Timeline[i].Container, &p.Timeline[i].Error)
	}
}

func (f *fields) cause(c *view.Cause) {
	f.text(&c.Summary, &c.Advice, &c.Command, &c.WaitsFor)
	f.facts(c.Evidence)
}

func (f *fields) facts(facts []view.Fact) {
	for i := range facts {
		f.text(&facts[i].Text, &facts[i].Path)
	}
}

func (f *fields) slowSteps(steps []view.SlowStep) {
	for i := range steps {
		f.pods = append(f.pods, &steps[i].Ref)
		f.text(&steps[i].Container, &steps[i].Error)
		f.cause(&steps[i].Cause)
	}
}

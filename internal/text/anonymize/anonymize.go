// Package anonymize replaces the names of pods, namespaces, nodes and images, and addresses, with numbered aliases.
// docs/security.md states what it does not replace.
//
// A name is either given, or learned from a place in a text where only a name can stand. From then on it is replaced
// wherever it is a whole word. The exception is a name that is also an ordinary word, such as a pod called "network":
// that is replaced only in those places, so that "failed to setup network" stays readable.
package anonymize

import (
	"cmp"
	_ "embed" // for the vocabulary
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/crilens/crilens/internal/text/redact"
)

// A kind is what a name stands for, and the first part of its alias. No name in Kubernetes has capital letters, so an
// alias cannot be taken for one.
type kind string

const (
	namespace kind = "NAMESPACE"
	pod       kind = "POD"
	workload  kind = "WORKLOAD"
	node      kind = "NODE"
	image     kind = "IMAGE"
	tag       kind = "TAG"
	host      kind = "HOST"
	ip        kind = "IP"
	mac       kind = "MAC"
	// verbatim is text that stays as it is.
	verbatim kind = ""
)

// A name is one thing that gets an alias.
type name struct {
	kind kind
	text string
}

// A phrase is a stretch of text, such as NAMESPACE/POD, taken apart into names and what stands between them.
type phrase []name

func (p phrase) String() string {
	var b strings.Builder
	for _, part := range p {
		b.WriteString(part.text)
	}
	return b.String()
}

// Names gives each name the same alias each time. Aliases are numbered in the order of their first use, so they say
// nothing of the name, nor of how many others there are. Add and Learn all names before the first Replace.
type Names struct {
	// known has each phrase by its text in lower case, and longest is the length of the longest of these.
	known   map[string]phrase
	longest int
	aliases map[name]string
	counts  map[kind]int
}

// New returns a set with no names.
func New() *Names {
	return &Names{known: map[string]phrase{}, aliases: map[name]string{}, counts: map[kind]int{}}
}

// AddPod adds a pod. Its namespace may be empty.
func (n *Names) AddPod(podNamespace, podName string) {
	space, own := name{namespace, podNamespace}, name{pod, podName}
	n.add(phrase{own})
	if podNamespace != "" && podName != "" {
		// With "_" they are the pod's log directory, and its sandbox's name in the runtime.
		n.add(phrase{space, {verbatim, "/"}, own})
		n.add(phrase{space, {verbatim, "_"}, own})
		n.add(phrase{own, {verbatim, "_"}, space})
	}
}

// generated is what a controller appends to its workload's name: an ordinal, or five random characters, which in a
// Deployment follow a hash and in a CronJob a time.
var generated = lazy(`(-\d+|(-[b-df-hj-np-tv-xz\d]{6,10})?-[b-df-hj-np-tv-xz24-9]{5})$`)

// AddWorkloadOf adds the name that a pod's name was generated from. Containers and volumes are often named after it.
func (n *Names) AddWorkloadOf(podName string) {
	if stem := generated().ReplaceAllString(podName, ""); stem != podName {
		n.add(phrase{{workload, stem}})
	}
}

// AddNode adds a name of the node, and its short form if it has a domain.
func (n *Names) AddNode(nodeName string) {
	n.add(phrase{{node, nodeName}})
	if short, _, _ := strings.Cut(nodeName, "."); !isIP(nodeName) {
		n.add(phrase{{node, short}})
	}
}

// AddImage adds an image, as a pod's spec names it.
func (n *Names) AddImage(reference string) {
	for _, found := range wholeImage().find(reference) {
		n.add(found.phrase)
	}
}

// Learn adds the names that text shows to be names.
func (n *Names) Learn(text string) {
	for _, p := range places() {
		for _, found := range p.find(text) {
			if p.proves(found.phrase) {
				n.add(found.phrase)
			}
		}
	}
}

// add keeps the first meaning of a text that has several.
func (n *Names) add(p phrase) {
	if key := lower(p.String()); key != "" && n.known[key] == nil {
		n.known[key], n.longest = p, max(n.longest, len(key))
	}
	if len(p) > 1 {
		for _, part := range p {
			if part.kind != verbatim && part.kind != tag { // alone, a tag such as "v2" or "1" can be anything
				n.add(phrase{part})
			}
		}
	}
}

// Pod returns the aliases of a pod.
func (n *Names) Pod(podNamespace, podName string) (namespaceAlias, podAlias string) {
	return n.alias(name{namespace, podNamespace}), n.alias(name{pod, podName})
}

// Node returns the alias of a node.
func (n *Names) Node(nodeName string) string { return n.alias(name{node, nodeName}) }

func (n *Names) alias(of name) string {
	key, replaced := canonical(of)
	if !replaced {
		return of.text
	}
	if n.aliases[key] == "" {
		n.counts[key.kind]++
		n.aliases[key] = fmt.Sprintf("%s-%d", key.kind, n.counts[key.kind])
	}
	return n.aliases[key]
}

// A match is a phrase at its offset in a text.
type match struct {
	start int
	phrase
}

func (m match) end() int { return m.start + len(m.String()) }

// cutWord is the last word of a text that was shortened. It may be the first half of a name.
var cutWord = lazy(`[\w.:/@-]+…`)

// Replace returns text with an alias in place of each name.
func (n *Names) Replace(text string) string {
	text = cutWord().ReplaceAllString(text, "…")
	return n.substitute(text, slices.Concat(n.inPlaces(text), n.asWords(text), byShape(text)))
}

// substitute writes aliases for the matches. Of those that overlap, the first wins, then the longest, then the one that
// is listed first.
func (n *Names) substitute(text string, matches []match) string {
	slices.SortStableFunc(matches, func(a, b match) int { return cmp.Or(a.start-b.start, b.end()-a.end()) })
	var b strings.Builder
	done := 0
	for _, m := range matches {
		if m.start < done {
			continue
		}
		b.WriteString(text[done:m.start])
		for _, part := range m.phrase {
			if part.kind == host && public(phrase{part}) { // it stays, but one of its labels may be a name
				b.WriteString(n.substitute(part.text, n.asWords(part.text)))
			} else {
				b.WriteString(n.alias(part))
			}
		}
		done = m.end()
	}
	return b.String() + text[done:]
}

// inPlaces finds names by where they stand, which also tells a pod from a namespace of the same name.
func (n *Names) inPlaces(text string) (matches []match) {
	for _, p := range places() {
		for _, found := range p.find(text) {
			switch known := n.known[lower(found.String())]; {
			case p.holds == anyName:
				matches = append(matches, found)
			case p.holds == knownName && known != nil:
				matches = append(matches, match{found.start, known})
			}
		}
	}
	return matches
}

// asWords finds the longest known phrase that begins at each word, unless that is an ordinary word.
func (n *Names) asWords(text string) (matches []match) {
	lowered := lower(text)
	for start := range len(text) {
		if !beginsWord(text, start) {
			continue
		}
		for end := min(start+n.longest, len(text)); end > start; end-- {
			if !endsWord(text, end) {
				continue
			}
			if p := n.known[lowered[start:end]]; p != nil && !ordinary(lowered[start:end]) && !public(p) {
				matches = append(matches, match{start, p})
				break
			}
		}
	}
	return matches
}

// wordList has the words of crilens's own sentences and commands, and of a node's standard paths, as far as
// redact.Common lacks them. A word that is missing here is replaced if a pod has it as its name, which hides too much
// and never too little.
//
//go:embed words.txt
var wordList string

var vocabulary = sync.OnceValue(func() []string { return strings.Fields(wordList) })

// ordinary reports whether text, in lower case, occurs in reports without being a name.
func ordinary(text string) bool {
	return len(text) == 1 || strings.Trim(text, "0123456789") == "" || redact.Common(text) || slices.Contains(vocabulary(), text)
}

var lower = redact.Lower

func alphanumeric(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
}

// beginsWord also accepts the place after an escape, such as %2F in a URL or \n in a quoted error.
func beginsWord(text string, at int) bool {
	return at == 0 || !alphanumeric(text[at-1]) || at >= 2 && text[at-2] == '\\' || at >= 3 && text[at-3] == '%'
}

func endsWord(text string, at int) bool { return at == len(text) || !alphanumeric(text[at]) }

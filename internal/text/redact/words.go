package redact

import (
	"cmp"
	_ "embed" // for the vocabulary and the list of reasons
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/crilens/crilens/internal/text/lazy"
)

// wordList has the words in which runtimes, plugins and registries write their errors. It leaves out words that are
// mainly used as names, such as "default", "web" or "admin".
//
//go:embed words.txt
var wordList string

var vocabulary = sync.OnceValue(func() map[string]bool {
	words := map[string]bool{}
	for _, text := range append([]string{wordList}, reasons...) {
		for _, w := range split(Lower(text)) {
			if _, err := strconv.Atoi(w.core); err != nil {
				words[w.core] = true
			}
		}
	}
	return words
})

// Common reports whether a word is one of those in which runtimes, plugins and registries write their errors.
func Common(word string) bool { return vocabulary()[Lower(word)] }

// A word is what stands between spaces, taken apart into its punctuation and the rest.
type word struct{ before, core, after string }

func (w word) String() string { return w.before + w.core + w.after }

const quotes = "\"'`"

func (w word) quoted() bool { return strings.ContainsAny(w.before, quotes) }

func split(text string) []word {
	var words []word
	for field := range strings.FieldsSeq(text) {
		rest := strings.TrimLeft(field, "\"'`([{\\")
		core := strings.TrimRight(rest, "\"'`)]}\\:;,.!?")
		words = append(words, word{field[:len(field)-len(rest)], core, rest[len(core):]})
	}
	return words
}

var (
	pluginType = lazy.Regexp(`^type="[\w-]{1,32}$`)
	sysctl     = lazy.Regexp(`^(/proc/sys/)?(net|kernel|vm|fs)([./][a-z][a-z0-9]*){0,2}[./][a-z]+(_[a-z0-9]+)+$`)
	number     = lazy.Regexp(`^(-?\d+|0x[0-9a-f]+)$`)
	quantity   = lazy.Regexp(`^(\d+(\.\d+)?(ms|s|m|h|%|[KMG]i?B))+$`)
	// What follows one of nameLabels is a name, even if it is a common word, unless it is one of notNames.
	nameLabels = []string{"pod", "pods", "namespace", "process", "pid"}
	notNames   = []string{
		"sandbox", "network", "name", "is", "was", "has", "in", "to", "for", "not", "does", "with", "failed", "caused", "exited",
		"from", "inside", "set", "ports", "affinity", "anti-affinity", "topology",
	}
	// A short number is no name after one of numberLabels, and a count is none before one of counted.
	numberLabels = []string{"status", "statuscode", "code", "range", "signal", "errno", "flags", "level"}
	counted      = []string{"nodes", "node(s", "insufficient", "too", "preemption", "attempts", "redirects", "retries"}
	count        = lazy.Regexp(`^\d{1,4}(/\d{1,4})?$`)
	// constant is a setting whose value is one of the kernel's or the kubelet's own words, as in flags=MS_BIND|MS_REC.
	constant = lazy.Regexp(`^(?:flags|fstype|errno|NetworkReady)=(.+)`)
)

// recognised reports whether words[i] is known to be neither a secret nor a name.
func recognised(words []word, i int) bool {
	w, previous, next := words[i], word{}, word{}
	if i > 0 {
		previous = words[i-1]
	}
	if i+1 < len(words) {
		next = words[i+1]
	}
	label := Lower(previous.core)
	labelled := slices.Contains(nameLabels, label) && previous.after == ""
	if slices.Contains(counted, Lower(next.core)) && count().MatchString(w.core) && !labelled {
		return true
	}
	if m := constant().FindStringSubmatch(w.core); m != nil {
		return !slices.ContainsFunc(strings.Split(m[1], "|"), func(part string) bool { return !Common(part) })
	}
	if code, err := strconv.Atoi(w.core); err == nil {
		status, _, _ := strings.Cut(http.StatusText(code), " ")
		return len(w.core) <= 3 && (slices.Contains(numberLabels, label) || status != "" && next.core == status)
	}
	if Common(w.core) {
		named := labelled && !slices.Contains(notNames, Lower(w.core))
		return !named && (!w.quoted() || w.after == "" || w.after == ":")
	}
	return w.String() == ":" || len(w.core) == 64 && longID().MatchString(w.core) || quantity().MatchString(w.core) ||
		isAddress(w.core) || sysctl().MatchString(w.core) || label == "plugin" && pluginType().MatchString(w.core)
}

// isAddress accepts an IP address, with or without a port, a subnet, and a range of addresses.
func isAddress(s string) bool {
	if strings.Contains(s, "%") { // a zone can be any text
		return false
	}
	for part := range strings.SplitSeq(strings.Replace(s, "->", "-", 1), "-") {
		_, notAddr := netip.ParseAddr(part)
		_, notPort := netip.ParseAddrPort(part)
		_, notSubnet := netip.ParsePrefix(part)
		if notAddr != nil && notPort != nil && notSubnet != nil {
			return false
		}
	}
	return true
}

// gapRow matches neighbouring gaps, and a word that says nothing as it stands alone between two.
var gapRow = lazy.Regexp(gap + `(?:[:,]?(?: [^\s:]+)? ` + gap + `)+`)

// keepRecognised puts a stand-in in place of each word that is not recognised.
func keepRecognised(text string) string {
	var kept []string
	words := split(text)
	for i, w := range words {
		switch {
		case recognised(words, i):
			kept = append(kept, w.String())
		case strings.HasSuffix(w.after, ":"), strings.HasSuffix(w.after, ","):
			kept = append(kept, standIn(w)+w.after[len(w.after)-1:])
		default:
			kept = append(kept, standIn(w))
		}
	}
	return gapRow().ReplaceAllString(strings.Join(slices.Compact(kept), " "), gap)
}

// standIn says what kind of thing a word is, where its form tells. A sentence can still be read with it.
func standIn(w word) string {
	switch key, value, isSetting := strings.Cut(w.core, "="); {
	case isSetting && Common(key):
		core := strings.TrimLeft(value, quotes)
		return key + "=" + standIn(word{value[:len(value)-len(core)], core, w.after})
	case strings.HasPrefix(w.core, "/"), strings.HasPrefix(w.core, "unix:///"):
		return "<path>"
	case scheme().MatchString(w.core):
		return "<url>"
	case number().MatchString(w.core):
		return "<number>"
	case w.quoted() && strings.ContainsAny(w.after, quotes):
		return "<name>"
	}
	return gap
}

// Lower changes only ASCII letters, and so leaves every byte in its place, which strings.ToLower does not.
func Lower(s string) string {
	b := []byte(s)
	for i, c := range b {
		if 'A' <= c && c <= 'Z' {
			b[i] = c - 'A' + 'a'
		}
	}
	return string(b)
}

// reasonList has the phrases that say why a call failed. They survive redaction, so that advice can depend on them.
//
//go:embed reasons.txt
var reasonList string

var reasons = slices.DeleteFunc(strings.Split(strings.ReplaceAll(reasonList, "\r", ""), "\n"), func(line string) bool { return line == "" || line[0] == '#' })

type foundReason struct {
	phrase   string
	from, to int
}

// findReasons returns the reasons in text, whatever their case, in order and without overlaps.
func findReasons(text string) []foundReason {
	lower := Lower(text)
	var all []foundReason
	for _, phrase := range reasons {
		wanted := Lower(phrase)
		for from := 0; ; from += len(wanted) {
			i := strings.Index(lower[from:], wanted)
			if i < 0 {
				break
			}
			from += i
			all = append(all, foundReason{phrase, from, from + len(wanted)})
		}
	}
	slices.SortFunc(all, func(a, b foundReason) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(b.to, a.to)) })
	end := 0
	return slices.DeleteFunc(all, func(r foundReason) bool {
		overlaps := r.from < end
		end = max(end, r.to)
		return overlaps
	})
}

// Reasons returns the last few reasons in text. The innermost error comes last, after whatever is quoted.
func Reasons(text string) []string {
	const few = 2
	found := findReasons(text)
	var phrases []string
	for _, r := range found[max(0, len(found)-few):] {
		phrases = append(phrases, r.phrase)
	}
	return phrases
}

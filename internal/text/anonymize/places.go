package anonymize

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// lazy compiles a pattern at its first use, so that the relay, which is the same program, does not carry it.
func lazy(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// A place is where crilens, Kubernetes or a runtime writes a name. Each named group of its pattern is a kind.
type place struct {
	holds   content
	pattern *regexp.Regexp
}

// content says what can stand in a place.
type content int

const (
	// anyName is a place that always holds a name.
	anyName content = iota
	// knownName holds a name or other text, and only the known names tell which.
	knownName
	// nameOrWord holds a name or an ordinary word, as after "image".
	nameOrWord
	// nameOrProse holds a name or any word at all, as after "pod". A name shows by a digit or by punctuation.
	nameOrProse
)

// fragments are the parts that patterns share. A quote may be escaped, as errors quote other errors.
var fragments = strings.NewReplacer(
	"{namespace}", `(?P<NAMESPACE>[a-z0-9](?:[a-z0-9-]*[a-z0-9])?)`,
	"{pod}", `(?P<POD>`+dnsName+`)`,
	"{node}", `(?P<NODE>`+dnsName+`)`,
	"{host}", `(?P<HOST>(?i:`+dnsName+`))`,
	"{known}", `(?P<POD>[\w./-]+)`,
	"{image}", `(?:`+registry+`)?`+repository+`(?:`+imageTag+`)?(?:`+digest+`)?`,
	"{tagged image}", registry+repository+`(?:`+imageTag+`(?:`+digest+`)?|`+digest+`)`,
	"{repository}", repository,
	"{quote}", `\\*["']`,
)

const (
	dnsName    = `[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?`
	registry   = `(?:(?P<HOST>[\w-]+(?:\.[\w-]+)+|localhost)(?::\d+)?|(?P<HOST>[\w-]+):\d+)/`
	repository = `(?P<IMAGE>\w(?:[\w./-]*\w)?)`
	imageTag   = `:(?P<TAG>\w(?:[\w.-]*\w)?)`
	digest     = `@(?P<TAG>sha\d+:[0-9a-f]+)`
)

// wholeImage is a text that is nothing but an image's name.
var wholeImage = sync.OnceValue(func() place { return place{anyName, regexp.MustCompile(fragments.Replace(`^{image}$`))} })

var places = sync.OnceValue(func() (all []place) {
	add := func(holds content, patterns ...string) {
		for _, pattern := range patterns {
			all = append(all, place{holds, regexp.MustCompile(fragments.Replace(pattern))})
		}
	}
	add(anyName,
		// Commands.
		`\bkubectl -n {namespace}`,
		`\bkubectl -n \S+ (?:logs |get pod |delete pod |events --for pod/){pod}`,
		`\bkubectl (?:-n \S+ get lease|get node) {node}`,
		`\bgetent hosts {host}`,
		// Objects, as the API server, the kubelet and CNI plugins name them.
		`\b[Pp]od(?:[ =:]+(?:{quote})?| \[){namespace}/{pod}`,
		`\bpods? {quote}{pod}(?:_{namespace}|{quote})`,
		`\b(?:sandbox|container) name {quote}(?:[a-z0-9-]+_)?{pod}_{namespace}_[0-9a-f-]{32,36}_`,
		`/log/pods/{namespace}_{pod}_`,
		`/namespaces/{namespace}/(?:pods/{pod})?`,
		`\bnamespaces? {quote}{namespace}{quote}`,
		`\b(?:Secret|ConfigMap|PVC|ResourceClaim) {namespace}/`,
		`\bsystem:serviceaccount:{namespace}`,
		`\bK8S_POD_NAMESPACE={namespace}`,
		`\bK8S_POD_NAME={pod}`,
		`\bnodes? {quote}{node}{quote}`,
		`(?:\bsystem:node:|\bnodeName(?:=|%3D)|/v1/nodes/|\bas node ){node}`,
		// Images.
		`\b(?:image|reference) {quote}{image}{quote}`,
		`(?:^|[\s"'(=]){tagged image}`,
		`://[^/\s]+/v2/{repository}/(?:manifests/(?P<TAG>[\w.:-]*\w)|blobs/)`,
		`\baccess denied for {image}`,
		// Servers.
		`\b(?:https?|grpcs?|tcp|nfs)://(?:\S*@)?{host}`,
		`\b(?:dial (?:tcp|udp)[46]?: lookup|server at) {host}`,
		`\bdial (?:tcp|udp)[46]? {host}:\d`,
		`^its server is {host}`,
		`(?:^|\s){host}:/[^/]`,
		`\bcertificate is valid for (?P<HOST>[^:]+), not {host}`,
	)
	add(knownName, `{quote}{known}{quote}`, `\bgrep -F -e {known}`, `\bfor pod {known}`, `\bcrilens explain (?:--verbose )?{known}`)
	add(nameOrWord, `\b(?:image|has been pulling|image comes from) {image}`)
	add(nameOrProse,
		`\b[Pp]od {pod}(?:[^/\w.-]|\.?$)`, `\b[Nn]amespace[ =]{namespace}`, `\b[Nn]ode[ =]{node}`, `\b(?:lookup|host) {host}`,
		`(?:^|[\s"'(=])(?P<HOST>[a-zA-Z0-9-]+(?:\.[a-zA-Z0-9-]+)*\.[a-zA-Z]{2,}):\d{2,5}\b`,
	)
	return all
})

// find returns, for each occurrence of the place, the text from its first name to its last.
func (p place) find(text string) (matches []match) {
	kinds := p.pattern.SubexpNames()
	for _, at := range p.pattern.FindAllStringSubmatchIndex(text, -1) {
		var m match
		for group, of := range kinds {
			start, end := at[2*group], at[2*group+1]
			if of == "" || start < 0 {
				continue
			}
			if m.phrase == nil {
				m.start = start
			} else {
				m.phrase = append(m.phrase, name{verbatim, text[m.end():start]})
			}
			m.phrase = append(m.phrase, name{kind(of), text[start:end]})
		}
		matches = append(matches, m)
	}
	return matches
}

// notAName has what else follows the word "pod" or "image": a number, a duration, a UID or an ID, a source file.
var notAName = lazy(`^(?:(?:[\d.]+[a-z]{0,2})+|[0-9a-f-]{12,}|\S+\.go)$`)

// proves reports whether what was found in the place is a name.
func (p place) proves(found phrase) bool {
	text := lower(found.String())
	switch {
	case p.holds == anyName:
		return true
	case p.holds == knownName, ordinary(text), notAName().MatchString(text):
		return false
	}
	return p.holds == nameOrWord || strings.ContainsAny(text, "0123456789.-")
}

var (
	ipv4 = lazy(`\d{1,3}(?:\.\d{1,3}){3}`)
	// colons is an IPv6 address, a MAC address, or neither.
	colons     = lazy(`(?i)(?:[0-9a-f]{1,4}|:)(?::[0-9a-f]{0,4}){1,8}(?:(?:\.\d{1,3}){3})?`)
	macAddress = lazy(`(?i)^[0-9a-f]{2}(?::[0-9a-f]{2}){5}$`)
	// dotted is a host, and the character after it. It goes by the ending, as files, sysctls and Go's functions have dots too.
	dotted = lazy(`(?i)((?:[a-z0-9-]+\.)+(?:com|net|org|io|dev|app|cloud|ai|co|edu|gov|internal|local|localdomain|lan|corp|svc|` +
		`example|test|au|br|ca|ch|cn|de|eu|fr|jp|nl|ru|se|uk|us))(?:[^a-z0-9]|$)`)
	// code has no names in it, whatever its words: a frame of a goroutine, a method, a kernel stack, a kernel's release.
	code = lazy(`^  at \S+$|\bis in [\w./]+ \[|\w+\.\(\*?\w+\)\.[\w.]+|\w+(?: < [\w.]+)+|^kernel: .*`)
)

// publicDomains have no host or name of a user's, and say which registry, driver or volume type is meant.
var publicDomains = strings.Fields(`localhost k8s.io kubernetes.io docker.io nvidia.com
	csi.aws.com csi.azure.com csi.ceph.com csi.storage.gke.io`)

// byShape finds the addresses that need no context, and the code that must stay as it is.
func byShape(text string) (matches []match) {
	// A pattern may take in the end of a label, as in "IPv6:fd00::1", so the search goes on inside what is no address.
	each := func(pattern *regexp.Regexp, identify func(string) (name, bool)) {
		for from := 0; ; {
			at := pattern.FindStringIndex(text[from:])
			if at == nil {
				return
			}
			start := from + at[0]
			found, ok := identify(text[start : from+at[1]])
			if from = start + 1; ok && beginsWord(text, start) && endsWord(text, start+len(found.text)) {
				matches, from = append(matches, match{start, phrase{found}}), start+len(found.text)
			}
		}
	}
	for _, at := range code().FindAllStringIndex(text, -1) {
		matches = append(matches, match{at[0], phrase{{verbatim, text[at[0]:at[1]]}}})
	}
	each(ipv4(), func(s string) (name, bool) { return name{ip, s}, isIP(s) })
	each(colons(), func(s string) (name, bool) {
		if !isIP(s) {
			s = strings.TrimSuffix(s, ":") // that of the sentence
		}
		if macAddress().MatchString(s) {
			return name{mac, s}, true
		}
		return name{ip, s}, isIP(s)
	})
	for _, at := range dotted().FindAllStringSubmatchIndex(text, -1) {
		if found := (phrase{{host, text[at[2]:at[3]]}}); !public(found) {
			matches = append(matches, match{at[2], found})
		}
	}
	return matches
}

func isIP(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}

// public reports whether a phrase is a single name that keeps its text.
func public(p phrase) bool {
	_, replaced := canonical(p[0])
	return len(p) == 1 && !replaced
}

// canonical returns the one form of a name that has several. replaced is false for a name that is the same everywhere.
func canonical(of name) (key name, replaced bool) {
	text := lower(of.text)
	if address, err := netip.ParseAddr(text); err == nil && of.kind != tag && of.kind != verbatim {
		address = address.Unmap()
		return name{ip, address.String()}, !address.IsLoopback() && !address.IsUnspecified()
	}
	switch of.kind {
	case verbatim:
		return of, false
	case image:
		text = strings.TrimPrefix(text, "library/") // which docker.io adds to a name of one word
	case tag:
		return name{tag, text}, text != "latest"
	case host:
		return name{host, text}, !slices.ContainsFunc(publicDomains, func(domain string) bool { return strings.HasSuffix("."+text, "."+domain) })
	}
	return name{of.kind, text}, text != ""
}

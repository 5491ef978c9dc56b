package anonymize

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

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

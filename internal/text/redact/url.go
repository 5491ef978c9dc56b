package redact

import (
	_ "crypto/sha256" // a digest is valid only if its hash is linked in
	_ "crypto/sha512"
	"net/url"
	"strings"

	"github.com/distribution/reference"

	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
)

// URL returns an address, with or without a scheme, less its login, query and fragment. Of one that cannot be parsed
// it keeps only the scheme.
func URL(address string) string {
	shown, _ := publicPart(address)
	return shown
}

var (
	scheme = lazy.Regexp(`^[a-zA-Z][a-zA-Z0-9+.-]*://`)
	digest = lazy.Regexp(`^@sha\d+:`)
)

// publicPart also reports whether it has hidden the end of the address.
func publicPart(address string) (shown string, endHidden bool) {
	prefix := scheme().FindString(address)
	rest := address[len(prefix):]
	query := strings.IndexAny(rest, "?#")
	// A password with a raw "/" or "?" would be parsed as a path or a query, so the login is found first.
	if at := loginEnd(rest); at >= 0 {
		if query >= 0 && query < at {
			return prefix + hidden, true
		}
		prefix, rest = prefix+hidden+"@", rest[at+1:]
		query = strings.IndexAny(rest, "?#")
	}
	suffix := ""
	if query >= 0 {
		rest, suffix = rest[:query], rest[query:query+1]+hidden
	}
	if _, err := url.Parse("//" + rest); err != nil {
		return strings.TrimSuffix(prefix, hidden+"@") + hidden, true
	}
	return prefix + rest + suffix, query >= 0
}

// loginEnd returns the index of the last "@" that does not begin an image's digest, or -1.
func loginEnd(s string) int {
	at := strings.LastIndexByte(s, '@')
	for at >= 0 && digest().MatchString(s[at:]) {
		at = strings.LastIndexByte(s[:at], '@')
	}
	return at
}

var (
	// credential matches a URL, a login with no scheme before it, or the label of a secret value, in that order of groups.
	credential = lazy.Regexp(`((?:[a-zA-Z][a-zA-Z0-9+.-]*)?://\S*)|([^\s"'=/:]+:(?:[^\s/]|/[^\s/])*@)|` +
		`(?i)(\?[\w.%-]+=|(?:password|passwd|token|secret|api[_-]?key)(?:=|\\?":)|\bbearer |\bauthorization: basic )`)
	clauseEnd = lazy.Regexp(`"?:?(\s|$)`)
)

// hideCredentials hides logins, queries and labelled values. A query or a value can have raw quotes and spaces in it,
// so that its end is unknown: after one, only recognised words are kept.
func hideCredentials(text string) string {
	var out strings.Builder
	for {
		m := credential().FindStringSubmatchIndex(text)
		if m == nil {
			return out.String() + text
		}
		out.WriteString(text[:m[0]])
		found, rest := text[m[0]:m[1]], text[m[1]:]
		switch isURL, isLogin := m[2] >= 0, m[4] >= 0; {
		case isURL:
			address := strings.TrimRight(found, `"'\:,;.)`)
			if host, _ := strings.CutPrefix(address, scheme().FindString(address)); !strings.ContainsAny(host, "/?#") {
				// What looks like a host may be the start of a login with a space in its password.
				if next, _, _ := strings.Cut(rest, "://"); strings.Contains(found[len(address)-len(host):], ":") && loginEnd(next) >= 0 {
					end := m[1] + loginEnd(next)
					end += clauseEnd().FindStringIndex(text[end:])[0]
					address = text[m[0]:end]
				}
			}
			shown, endHidden := publicPart(address)
			out.WriteString(shown)
			if text = text[m[0]+len(address):]; endHidden {
				return out.String() + afterSecret(text)
			}
		case isLogin:
			if at := loginEnd(text[m[0] : m[1]+clauseEnd().FindStringIndex(rest)[0]]); at >= 0 {
				found, rest = hidden+"@", text[m[0]+at+1:]
			}
			out.WriteString(found)
			text = rest
		default:
			return out.String() + found + hidden + afterSecret(rest)
		}
	}
}

// afterSecret drops the rest of the word in which a secret has begun, and what is not recognised after that.
func afterSecret(text string) string {
	end := clauseEnd().FindStringIndex(text)
	return text[end[0]:end[1]] + keepRecognised(text[end[1]:])
}

// Image returns a valid image name unchanged, and one whose only fault is a capital letter. Any other may hold a login,
// and there is no telling where, so nothing of it is kept.
func Image(name string) string {
	if name == "" {
		return ""
	}
	if safetext.Message(name) == name {
		if _, err := reference.ParseAnyReference(strings.ToLower(name)); err == nil {
			return name
		}
	}
	return "<invalid name>"
}

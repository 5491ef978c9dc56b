package redact

import (
	"encoding/json"
	"net/url"
	"strconv"
	"strings"
	"unicode/utf8"
)

const (
	// A value shorter than minSecret, such as "1" or "true", is no secret, and hiding it would shred the text.
	minSecret = 5
	// A word of a secret is known by its first wordPrefix bytes, and a whole secret by its first secretPrefix.
	wordPrefix, secretPrefix = 8, 32
	// These bound the work on one text.
	maxSecrets, maxSecretBytes = 2048, 256 << 10
)

func searchable(secrets []string) bool {
	size := 0
	for _, secret := range secrets {
		size += len(secret)
	}
	return len(secrets) <= maxSecrets && size <= maxSecretBytes
}

// strike hides every word that a secret touches. It looks for each secret whole, in the usual encodings, and for its
// uncommon words by themselves, which finds them however the rest was escaped, split or shortened.
func strike(text string, secrets []string) string {
	if len(secrets) == 0 {
		return text
	}
	struck, ownEnd := make([]bool, len(text)), ownWording(text)
	mark := func(from, to int) {
		// The argument "serve" is not in "is reserved", nor "space" in "no space left on device".
		if to < ownEnd[from] || to == ownEnd[from] && from > 0 && ownEnd[from-1] == to {
			return
		}
		for i := from; i < to; i++ {
			struck[i] = true
		}
	}

	forms, words := map[string]bool{}, map[string]bool{}
	addWord := func(word string) {
		if len(word) >= minSecret && !Common(word) {
			words[word[:min(len(word), wordPrefix)]] = true
		}
	}
	for _, secret := range secrets {
		if len(secret) < minSecret {
			continue
		}
		inGo := strconv.Quote(secret)
		inJSON, _ := json.Marshal(secret) // a string always can be
		for _, form := range []string{secret, inGo[1 : len(inGo)-1], string(inJSON[1 : len(inJSON)-1]), url.QueryEscape(secret)} {
			forms[form] = true
		}
		for word := range strings.FieldsFuncSeq(secret, func(r rune) bool { return r < utf8.RuneSelf && !inWord(byte(r)) }) {
			addWord(word)
			// The rest of a word stays as it is when a letter in it is escaped.
			for part := range strings.FieldsFuncSeq(word, func(r rune) bool { return r >= utf8.RuneSelf }) {
				addWord(part)
			}
		}
	}
	for form := range forms {
		start := form[:min(len(form), secretPrefix)]
		for from := 0; ; {
			i := strings.Index(text[from:], start)
			if i < 0 {
				break
			}
			from += i
			same := len(start)
			for same < len(form) && from+same < len(text) && text[from+same] == form[same] {
				same++
			}
			mark(from, from+same)
			from += same
		}
	}
	for from := range len(text) {
		for to := from + minSecret; to <= min(from+wordPrefix, len(text)); to++ {
			if words[text[from:to]] {
				mark(from, to)
			}
		}
	}
	return hideWords(text, struck)
}

// ownWording gives, for each byte of a common word or a known reason, where that ends; for other bytes, zero.
func ownWording(text string) []int {
	ends := make([]int, len(text))
	own := func(from, to int) {
		for i := from; i < to; i++ {
			ends[i] = to
		}
	}
	for from := 0; from < len(text); from++ {
		to := from
		for to < len(text) && inWord(text[to]) {
			to++
		}
		if Common(text[from:to]) {
			own(from, to)
		}
		from = to
	}
	for _, found := range findReasons(text) {
		own(found.from, found.to)
	}
	return ends
}

// hideWords widens what is struck to whole words, and puts one mark in place of each stretch.
func hideWords(text string, struck []bool) string {
	for i := 1; i < len(text); i++ {
		struck[i] = struck[i] || struck[i-1] && inWord(text[i-1]) && inWord(text[i])
	}
	for i := len(text) - 2; i >= 0; i-- {
		struck[i] = struck[i] || struck[i+1] && inWord(text[i+1]) && inWord(text[i])
	}
	var out strings.Builder
	for i := range len(text) {
		if !struck[i] {
			out.WriteByte(text[i])
		} else if i == 0 || !struck[i-1] {
			out.WriteString(hidden)
		}
	}
	return out.String()
}

func inWord(b byte) bool {
	return b >= utf8.RuneSelf || '0' <= b && b <= '9' || 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z'
}

// Package redact takes secrets out of error texts, URLs and image names. docs/security.md states what it promises.
//
// Where the extent of a secret is known, it is struck out. Where it is not, only what is recognised is kept.
package redact

import (
	"cmp"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// hidden stands for a secret, and gap for words that are not recognised.
	hidden, gap = "***", "…"
	// withheld stands for an error of which too little would be left to read.
	withheld = "the whole error is in the events or the kubelet's log"
	// maxSearched bounds the work on one text.
	maxSearched = 8 << 10
)

// Error returns an error's text as one bounded line, without the given values, and without logins, the queries of URLs
// and values that are labelled as secret.
func Error(text string, secrets ...string) string {
	if !searchable(secrets) {
		return Outline(text)
	}
	return readable(hideCredentials(strike(bounded(text), secrets)))
}

var (
	hiddenRow = lazy.Regexp(`\*\*\*(?:[^\pL\pN]*\*\*\*)+`)
	// ociFailure matches an error that the OCI runtime wrote.
	ociFailure = lazy.Regexp(`OCI runtime|container create failed|(runc|crun) create failed|unable to start container process`)
	// logFields come before runc's error where CRI-O passes on the whole line of its log.
	logFields = lazy.Regexp(`time="[^"]*" level=\w+ msg="`)
)

// readable joins neighbouring marks into one, and gives no text that is only a mark.
func readable(text string) string {
	if strings.Contains(text, hidden) && !strings.ContainsFunc(text, unicode.IsLetter) {
		return withheld
	}
	return safetext.Message(hiddenRow().ReplaceAllString(text, hidden))
}

// Reported is Error for a text that may have the OCI runtime's error in it, and then is Outline.
func Reported(text string, secrets ...string) string {
	if ociFailure().MatchString(text) {
		return Outline(text, secrets...)
	}
	return Error(text, secrets...)
}

// Outline is for an error that may repeat a secret which is not at hand, as the OCI runtime repeats a command, quoted
// or not. It keeps the opening words for as long as they are recognised, and of the rest only the reasons that it knows.
func Outline(text string, secrets ...string) string {
	if !searchable(secrets) {
		secrets = nil
	}
	var kept []string
	words := split(logFields().ReplaceAllString(strike(bounded(text), secrets), ""))
	for i, w := range words {
		if !recognised(words, i) || w.quoted() && !longID().MatchString(w.core) {
			opening := strings.Join(append(kept, hidden), " ")
			// A long command pushes the reason to the very end.
			for _, reason := range Reasons(text[max(0, len(text)-maxSearched):]) {
				if !strings.Contains(strings.ToLower(opening), strings.ToLower(reason)) {
					opening += ": " + reason
				}
			}
			return readable(opening)
		}
		kept = append(kept, w.String())
	}
	return safetext.Message(strings.Join(kept, " "))
}

var longID = lazy.Regexp(`\b([0-9a-f]{12})[0-9a-f]{52}\b`)

// ForPod is for readers who may see a pod but not its node. An error can name another pod or a process in any way at
// all, so only recognised words are kept. If they do not make a sentence, it says where the whole error is.
func ForPod(text string) string {
	const wordsBetweenGaps = 4
	text = bounded(text)
	kept := longID().ReplaceAllString(keepRecognised(text), "$1")
	gaps := strings.Count(kept, gap)
	if left := len(strings.Fields(kept)) - gaps; 2*left < len(strings.Fields(text)) || left < (gaps-1)*wordsBetweenGaps {
		return strings.Join(append(Reasons(text), withheld), "; ")
	}
	if outer, reasonLost := strings.CutSuffix(kept, ": "+gap); reasonLost {
		kept = outer + "; " + withheld
	}
	return safetext.Message(kept)
}

// unquoted stands for the part of a log's line that may not be written down.
const unquoted = "its text is quoted only on a terminal or with --logs"

// Logged is ForPod for a line of a log, which may repeat a secret that is not at hand.
func Logged(text string) string {
	return cmp.Or(configError(text), strings.Replace(ForPod(text), withheld, unquoted, 1))
}

// Output is what may be written down of a program's output: which common error it is. A program may print a secret in
// any words at all, so not even the recognised ones are kept.
func Output(text string) string { return cmp.Or(strings.Join(Reasons(text), ": "), unquoted) }

// bounded cuts a long text between words, since part of a secret may be too little to be recognised.
func bounded(text string) string {
	if len(text) <= maxSearched {
		return text
	}
	return text[:strings.LastIndexFunc(text[:maxSearched], func(r rune) bool { return r < unicode.MaxASCII && unicode.IsSpace(r) })+1] + hidden
}

// objectName matches the name of an object, a container, a volume or a key, all of which the API server validates.
const objectName = `[\w.-]{1,253}`

// configErrors are the kubelet's messages for a container or a volume that it cannot configure, up to where they begin to quote
// anything but a name. Its other messages may repeat a command or a variable.
var configErrors = lazy.Regexp(`^(?:MountVolume\.SetUp failed for volume "` + objectName + `" ?: )?(` + strings.Join([]string{
	`(?:secret|configmap) "` + objectName + `" not found`,
	`couldn't find key ` + objectName + ` in (?:Secret|ConfigMap) ` + objectName + `/` + objectName + `$`,
	`(?:configmap|secret) references non-existent (?:config|secret) key: ` + objectName + `$`,
	`failed to sync (?:secret|configmap) cache`,
	`container has runAsNonRoot and image (?:will run as root|has non-numeric user)`,
	`container's runAsUser breaks non-root policy`,
	`failed to (?:prepare subPath|create subPath directory) for volumeMount "` + objectName + `"`,
	`services have not yet been read at least once`,
}, "|") + `)`)

// WaitingMessage returns the part of a waiting container's message that is known to hold no secret, if any.
func WaitingMessage(waiting *corev1.ContainerStateWaiting) string {
	if waiting.Reason != "CreateContainerConfigError" {
		return ""
	}
	return configError(waiting.Message)
}

func configError(text string) string {
	if m := configErrors().FindStringSubmatch(text); m != nil {
		return strings.Clone(m[1])
	}
	return ""
}

// PodMessage returns why the kubelet has ended or refused a pod. It words an eviction and a shortage from names and
// quantities. Any other message may repeat a plugin's error.
func PodMessage(status corev1.PodStatus) string {
	if status.Reason == "Evicted" || strings.HasPrefix(status.Reason, "OutOf") || status.Message == "" {
		return Error(status.Message)
	}
	return Logged(Reported(status.Message))
}

// ExitMessage returns the recognised reasons for which the runtime could not start a container. The message of one that
// did start is the container's own, and none of it is kept.
func ExitMessage(exit *corev1.ContainerStateTerminated) string {
	if exit.Reason != "StartError" {
		return ""
	}
	return strings.Join(Reasons(exit.Message), ": ")
}

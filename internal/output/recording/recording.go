// Package recording keeps the evidence behind an answer of explain, and works the answer out from it again.
package recording

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"reflect"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/internal/waitfor"
)

const (
	// version changes when a field of the evidence changes its name or its meaning.
	version = 1
	// maxSize is some hundred times that of an ordinary recording.
	maxSize = 4 << 20
)

// Recording is one answer, with the evidence in place of all that follows from it.
type Recording struct {
	Version int `json:"recordingVersion"`
	// Answer has a cause only if that rests on an earlier inspection, or on the history.
	Answer view.Explanation `json:"answer"`
	answers.Basis
}

// New records an answer.
func New(answer view.Explanation, basis answers.Basis) Recording {
	if basis.Diagnosed {
		answer.Cause, answer.Doing, answer.Progress = nil, "", nil
	}
	return Recording{Answer: answer, Basis: basis}
}

// Replay gives the answer that this release works out from the evidence.
func (r Recording) Replay(verbose bool) view.Explanation {
	e := r.Answer
	if r.Evidence == nil {
		return e
	}
	if r.Diagnosed {
		e.Pod = answers.WithCause(e.Pod, diagnose.Explain(*r.Evidence), r.InTime, false)
	}
	if verbose {
		e.Seen = diagnose.Seen(*r.Evidence, false)
	}
	return e
}

// Save writes the recording, less all that its verbose answer does not show, to a new file that only its owner can read.
// It returns what it wrote.
func (r Recording) Save(file string) (Recording, error) {
	// The evidence is shared with the observer, and is changed only in a copy.
	data, err := json.Marshal(r)
	if err != nil {
		return r, err
	}
	var saved Recording
	if err := json.Unmarshal(data, &saved); err != nil {
		return r, err
	}
	saved.Version = version
	saved.withhold()
	if data, err = json.Marshal(saved); err != nil {
		return r, err
	}
	if len(data) >= maxSize {
		return r, fmt.Errorf("the recording would be larger than the limit of %d MiB", maxSize>>20)
	}
	return saved, cli.WriteNewFile(file, string(data)+"\n")
}

// Load reads a recording, which may come from anybody.
func Load(file string) (r Recording, err error) {
	f, err := os.Open(file)
	if err != nil {
		return r, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxSize+1))
	if err != nil {
		return r, err
	}
	if len(data) > maxSize {
		return r, fmt.Errorf("%s is larger than the limit of %d MiB for a recording", file, maxSize>>20)
	}
	// A newer format may have fields of other types, and the version is read all the same.
	switch err = json.Unmarshal(data, &r); {
	case r.Version > version:
		return r, fmt.Errorf("%s has format version %d, and this crilens reads up to %d; use a newer one", file, r.Version, version)
	case err == nil && r.Version < 1:
		return r, fmt.Errorf("%s is not a recording of \"crilens explain --record\"", file)
	case err == nil:
		err = r.check()
	}
	if err != nil {
		return r, fmt.Errorf("%s is damaged, or is no recording: %s", file, safetext.Message(err.Error()))
	}
	return r, nil
}

// check replays the recording once. The rules trust the collectors, so evidence that none would give can make one panic.
func (r Recording) check() (err error) {
	defer func() {
		if recover() != nil {
			err = errors.New("its evidence is incomplete")
		}
	}()
	switch shown, _ := json.Marshal(r.Replay(true)); { // what was decoded always encodes
	case r.Answer.Ref.Name == "":
		return errors.New("it names no pod")
	case r.Diagnosed && r.Evidence == nil:
		return errors.New("its evidence is missing")
	case safetext.Line(string(shown), len(shown)) != string(shown):
		return errors.New("it has characters that cannot be printed")
	}
	return nil
}

// withhold takes out of the evidence what the verbose answer neither shows nor depends on. It tries each change and keeps
// it if the answer stays the same, so that a new kind of evidence is covered without being listed here.
func (r *Recording) withhold() {
	s := r.Evidence
	if s == nil {
		return
	}
	want := r.Replay(true)
	same := func() bool { return reflect.DeepEqual(r.Replay(true), want) }

	// What the inspection found of the other pods.
	node := s.Node
	pruneMap(node.Runtime.Pods, same)
	pruneMap(node.Sockets, same)
	pruneMap(node.Pods, same)
	pruneMap(node.Logs.Containers, same)
	prune((*[]waitfor.Vertex)(&node.Host.Waits), same)
	prune(&node.Stacks.Kubelet, same)
	prune(&node.Stacks.Runtime, same)
	prune(&node.Stacks.Plugins, same)
	prune(&node.Plugins, same)
	prune(&node.Pulls, same)

	// Any other text, such as a label or a volume's handle, gives way to an alias, which still shows what is equal.
	texts := map[string]bool{}
	rewrite(reflect.ValueOf(s), func(text string) string { texts[text] = true; return text })
	replace := func(from, to string) {
		rewrite(reflect.ValueOf(s), func(text string) string {
			if text == from {
				return to
			}
			return text
		})
	}
	delete(texts, "")
	for i, text := range slices.Sorted(maps.Keys(texts)) {
		alias := fmt.Sprint("<withheld ", i, ">")
		if replace(text, alias); !same() {
			replace(alias, text)
		}
	}
}

func prune[T any](list *[]T, same func() bool) {
	for i := len(*list) - 1; i >= 0; i-- {
		whole := *list
		if *list = slices.Concat(whole[:i], whole[i+1:]); !same() {
			*list = whole
		}
	}
}

func pruneMap[V any](m map[string]V, same func() bool) {
	for _, key := range slices.Sorted(maps.Keys(m)) {
		value := m[key]
		if delete(m, key); !same() {
			m[key] = value
		}
	}
}

// vocabulary has the fields that hold only the words of a program or the kernel, which a later rule may know.
var vocabulary = []string{"Function", "Wait", "Wchan", "Stack", "Verb", "Reason"}

// rewrite changes each text that v leads to. A string of a named type is one of a fixed set, and stays.
func rewrite(v reflect.Value, change func(string) string) {
	switch v.Kind() {
	case reflect.String:
		if v.Type() == reflect.TypeFor[string]() {
			v.SetString(change(v.String()))
		}
	case reflect.Pointer:
		rewrite(v.Elem(), change)
	case reflect.Slice:
		for i := range v.Len() {
			rewrite(v.Index(i), change)
		}
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() && (value.Kind() == reflect.Struct || !slices.Contains(vocabulary, field.Name)) {
				rewrite(value, change)
			}
		}
	case reflect.Map:
		changed := func(old reflect.Value) reflect.Value {
			value := reflect.New(old.Type()).Elem()
			value.Set(old)
			rewrite(value, change)
			return value
		}
		for _, key := range v.MapKeys() {
			value := v.MapIndex(key)
			v.SetMapIndex(key, reflect.Value{})
			v.SetMapIndex(changed(key), changed(value))
		}
	default:
	}
}

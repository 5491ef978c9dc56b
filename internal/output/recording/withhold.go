package recording

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/crilens/crilens/internal/waitfor"
)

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

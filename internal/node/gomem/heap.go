package gomem

import (
	"slices"
)

// Sizes in Go's heap, and offsets in runtime.mspan.
const (
	pageSize, arenaSize            = 8 << 10, 64 << 20
	spanStart, spanPages, spanSize = 24, 32, 144
)

// heapLayout leads from an address to the object that it is in. Without the bounds of an object, its neighbour's
// fields would be taken for its own, and the neighbour may be another pod's.
type heapLayout struct {
	// arenas is the address, as linked, of the pointer to the table of arenas. bias is added to an address to index it.
	arenas, bias uint64
	// spans is an offset in runtime.heapArena, and objectSize one in runtime.mspan.
	spans, objectSize uint64
}

// span is a run of pages with objects of one size.
type span struct{ start, objectSize uint64 }

// findHeap finds mheap_.arenas, as the table that leads to a span which holds the main goroutine.
func (p *Process) findHeap(module words, l *layout, main uint64) (heapLayout, bool) {
	var h heapLayout
	if !l.linkRegister {
		h.bias = 1 << 47
	}
	switch l.goVersion { // An arena once began with its bitmap.
	case 19:
		h.spans = arenaSize / 32
	case 20, 21:
		h.spans = arenaSize/64 + arenaSize/4096
	}
	s := make(words, spanSize)
	for _, section := range []uint64{moduleBSS, moduleNoPointerBSS} {
		for address, table := range p.variables(module, section, 8) {
			if table.at(0) == 0 || table.at(0)%4096 != 0 {
				continue
			}
			arena := p.word(table.at(0) + (main+h.bias)/arenaSize*8)
			if arena == 0 || !read(p.memory, p.word(arena+h.spans+main%arenaSize/pageSize*8), s) || s.at(spanPages) != 1 || main-s.at(spanStart) >= pageSize {
				continue
			}
			// The size of its objects is followed by the end of the last.
			for h.objectSize = 64; h.objectSize < spanSize-8; h.objectSize += 8 {
				size, start := s.at(h.objectSize), s.at(spanStart)
				if size > l.waiting && size <= 1024 && (main-start)%size < 16 && s.at(h.objectSize+8)-start-1 < pageSize {
					h.arenas = address - p.bias
					return h, true
				}
			}
		}
	}
	return h, false
}

// arenaOf returns the address of the arena that holds an address, or zero if that is not in the heap.
func (p *Process) arenaOf(address uint64) uint64 {
	if address < 1<<32 || address >= 1<<48 {
		return 0
	}
	index := (address + p.heap.bias) / arenaSize
	arena, known := p.arenas[index]
	if !known && p.spend() {
		arena = p.word(p.arenaTable + index*8)
		p.arenas[index] = arena
	}
	return arena
}

// objectAt returns the bounds of the object that an address is in. The size is zero if there is none.
func (p *Process) objectAt(address uint64) (start, size uint64) {
	arena := p.arenaOf(address)
	if arena == 0 {
		return 0, 0
	}
	s, known := p.spans[address/pageSize]
	if !known && p.spend() {
		raw := p.scratch[:spanSize]
		if read(p.memory, p.word(arena+p.heap.spans+address%arenaSize/pageSize*8), raw) && (address-raw.at(spanStart))/pageSize < raw.at(spanPages) {
			s = span{raw.at(spanStart), raw.at(p.heap.objectSize)}
		}
		p.spans[address/pageSize] = s
	}
	if s.objectSize == 0 {
		return 0, 0
	}
	return address - (address-s.start)%s.objectSize, s.objectSize
}

const (
	minName, maxString = 3, 512
	// A name of uniqueFrom bytes or more, such as a UID, also matches inside a longer word.
	uniqueFrom = 32
	// Objects of maxObject bytes or more are skipped: they are stacks, buffers, or managers that point to every pod.
	maxObject   = 2048
	maxMentions = 64
)

// Names is a set of names to look for. It is safe for concurrent use.
type Names struct{ byPrefix map[[minName]byte][]string }

// NewNames leaves out those that are too short to mean anything.
func NewNames(names []string) Names {
	n := Names{map[[minName]byte][]string{}}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if len(name) >= minName {
			prefix := [minName]byte([]byte(name))
			n.byPrefix[prefix] = append(n.byPrefix[prefix], name)
		}
	}
	return n
}

// in returns the names that the text is, or has as a part, as a path does.
func (n Names) in(text []byte) (found []string) {
	joined := func(i int) bool {
		if i < 0 || i >= len(text) {
			return false
		}
		c := text[i]
		return 'a' <= c|0x20 && c|0x20 <= 'z' || '0' <= c && c <= '9' || c == '-' || c == '.'
	}
	for i := 0; i+minName <= len(text); i++ {
		if joined(i-1) && text[i-1] != '-' {
			continue
		}
		for _, name := range n.byPrefix[[minName]byte(text[i:])] {
			end := i + len(name)
			if end <= len(text) && string(text[i:end]) == name && (len(name) >= uniqueFrom || !joined(i-1) && !joined(end)) {
				found = append(found, name)
			}
		}
	}
	return found
}

// A Mention is a name that a frame leads to.
type Mention struct {
	Name string
	// Hops is how many objects lie between the frame and the string.
	Hops int
	// Argument is set if the way starts at one of the function's arguments.
	Argument bool
}

// A Search finds names in one process, and reads no string or object twice.
type Search struct {
	process *Process
	names   Names
	strings map[[2]uint64][]string
	objects map[uint64]*object
	// visit counts the calls of Mentions.
	visit int
}

type object struct {
	words   words
	visited int
}

// Search begins a search. It finds no more once the look has used up its reads.
func (p *Process) Search(names Names) *Search {
	return &Search{process: p, names: names, strings: map[[2]uint64][]string{}, objects: map[uint64]*object{}}
}

// Mentions returns the names that a frame leads to through at most so many objects, the nearest first. A name comes
// once for each string that has it. A slot that the function has not yet written can be left from an earlier call.
func (s *Search) Mentions(f Frame, hops int) (found []Mention) {
	type part struct {
		words
		argument bool
	}
	s.visit++
	level := []part{{f.args, true}, {f.locals, false}}
	for hop := 0; hop <= hops; hop++ {
		var next []part
		for _, in := range level {
			for i := uint64(0); i < in.size() && len(found) < maxMentions; i += 8 {
				address, length := in.at(i), in.at(i+8)
				if s.process.arenaOf(address) == 0 {
					continue
				}
				if minName <= length && length <= maxString {
					for _, name := range s.namesAt(address, length) {
						found = append(found, Mention{name, hop, in.argument})
					}
				} else if hop < hops {
					if o := s.objectAt(address); o != nil && o.visited != s.visit {
						o.visited, next = s.visit, append(next, part{o.words, in.argument})
					}
				}
			}
		}
		level = next
	}
	return found
}

func (s *Search) namesAt(address, length uint64) []string {
	p, key := s.process, [2]uint64{address, length}
	names, known := s.strings[key]
	if !known && p.spend() {
		if text := p.scratch[:length]; read(p.memory, address, text) {
			names = s.names.in(text)
		}
		s.strings[key] = names
	}
	return names
}

func (s *Search) objectAt(address uint64) *object {
	start, size := s.process.objectAt(address)
	if size < 16 || size >= maxObject {
		return nil
	}
	o, known := s.objects[start]
	if !known && s.process.spend() {
		if o = (&object{words: make(words, size)}); !read(s.process.memory, start, o.words) {
			o = nil
		}
		s.objects[start] = o
	}
	return o
}

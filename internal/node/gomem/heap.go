package gomem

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

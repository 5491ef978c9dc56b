package gomem

import (
	"debug/elf"
	"fmt"
	"io"
	"iter"
)

// oldestGo is the oldest minor version whose layout is known. One that is newer than all is taken to be like the
// newest, if it passes the checks.
const oldestGo = 19

// Offsets in runtime.g that all versions share, and how much of it is read.
const (
	gStackLow, gStackHigh = 0, 8
	gSP, gPC, gSelf       = 56, 64, 72
	gSize                 = 384
)

// maxStatic bounds the search of a section for one of the runtime's variables. The linker puts large ones last.
const maxStatic = 4 << 20

// layout is where an executable's runtime keeps its goroutines. Addresses are as linked.
type layout struct {
	goVersion int
	// linkRegister is set where a call leaves the return address in a register, and not on the stack.
	linkRegister bool
	functions    functions
	allGs        uint64

	// Offsets in runtime.g. parent is zero before Go 1.21.
	syscallSP, status, id, parent, createdAt, waiting uint64
	// Offsets in runtime.sudog.
	waitLink, channel uint64

	heap heapLayout
}

// findLayout searches a running program for what stripping has left without a name, and checks each find against
// what must be true of the main goroutine.
func (p *Process) findLayout(e executable) (*layout, error) {
	version, err := e.goVersion(p.file)
	if err != nil {
		return nil, err
	}
	l := &layout{
		goVersion: version, linkRegister: elf.Machine(e.header.Machine) == elf.EM_AARCH64,
		syscallSP: 112, status: 144, id: 152, waitLink: 64, channel: 80,
	}
	switch {
	case version >= 26:
		l.syscallSP, l.waitLink, l.channel = 104, 72, 88
	case version == 25:
		l.syscallSP = 104
	case version >= 23:
		l.status, l.id = 152, 160
	}
	unknown := func(what string) (*layout, error) {
		return nil, fmt.Errorf("its %s is not laid out as expected of Go 1.%d", what, version)
	}
	module, ok := p.findModule(e, l)
	if !ok {
		return unknown("table of functions")
	}
	main, ok := p.findGoroutines(module, l)
	if !ok {
		return unknown("list of goroutines")
	}
	if l.heap, ok = p.findHeap(module, l, main); !ok {
		return unknown("heap")
	}
	return l, nil
}

// Offsets in runtime.moduledata.
const (
	moduleNames, modulePCTables, moduleRecords, moduleEntries, moduleBuckets = 8, 80, 104, 128, 152
	moduleMinPC, moduleMaxPC, moduleText                                     = 160, 168, 176
	moduleBSS, moduleNoPointerBSS                                            = 224, 240
	moduleSize                                                               = 256
)

// findModule finds runtime.firstmoduledata, which starts with the address of the tables' header and a slice that
// begins right after that header.
func (p *Process) findModule(e executable, l *layout) (words, bool) {
	const magic118, magic120 = 0xfffffff0, 0xfffffff1
	section, ok := e.sections[".go.module"]
	if !ok {
		section = e.sections[".noptrdata"]
	}
	for _, m := range scan(p.memory, section.Addr+p.bias, section.Size, moduleSize) {
		if m.at(moduleNames)-m.at(0)-1 >= 128 || m.at(moduleNames+8) != m.at(moduleNames+16) {
			continue
		}
		inFile := true
		offsetOf := func(field uint64) uint64 {
			offset, ok := e.offsetOf(m.at(field) - p.bias)
			inFile = inFile && ok
			return offset
		}
		l.functions = functions{
			names: offsetOf(moduleNames), pcTables: offsetOf(modulePCTables), records: offsetOf(moduleRecords),
			entries: offsetOf(moduleEntries), buckets: offsetOf(moduleBuckets),
			text: m.at(moduleText) - p.bias, minPC: m.at(moduleMinPC) - p.bias, maxPC: m.at(moduleMaxPC) - p.bias,
			sites: map[uint64]site{},
		}
		header := make(words, 8)
		if at := offsetOf(0); inFile && read(p.file, at, header) && (uint32(header.at(0)) == magic118 || uint32(header.at(0)) == magic120) {
			l.functions.quantum = uint64(header[6])
			return m, true
		}
	}
	return nil, false
}

// findGoroutines finds runtime.allgs, the slice whose first element is the main goroutine, and returns that one's
// address. The fields at the far end of a goroutine lie around the address of the function that it started with.
func (p *Process) findGoroutines(module words, l *layout) (main uint64, ok bool) {
	g := make(words, gSize)
	for address, slice := range p.variables(module, moduleBSS, 24) {
		if slice.at(0) < pageSize || slice.at(8) == 0 || slice.at(8) > slice.at(16) || slice.at(16) > 1<<24 {
			continue
		}
		if main = p.word(slice.at(0)); !read(p.memory, main, g) || g.at(gSelf) != main || g.at(l.id) != 1 {
			continue
		}
		for start := l.id + 32; start < gSize-16; start += 8 {
			if l.functions.at(p.file, g.at(start)-p.bias).function == "runtime.main" {
				l.allGs, l.createdAt, l.waiting = address-p.bias, start-16, start+16
				if l.goVersion >= 21 {
					l.parent = start - 24
				}
				return main, true
			}
		}
	}
	return 0, false
}

// variables scans one of the module's sections, which is given by the offset of its bounds.
func (p *Process) variables(module words, section, size uint64) iter.Seq2[uint64, words] {
	return scan(p.memory, module.at(section), module.at(section+8)-module.at(section), size)
}

// scan yields each aligned address in a range, with the size bytes that begin there.
func scan(memory io.ReaderAt, start, length, size uint64) iter.Seq2[uint64, words] {
	const chunk = 32 << 10
	return func(yield func(uint64, words) bool) {
		buf := make(words, chunk+size)
		for done := uint64(0); done < min(length, maxStatic); done += chunk {
			part := buf[:min(buf.size(), length-done)]
			if !read(memory, start+done, part) {
				return
			}
			for i := uint64(0); i < chunk && i+size <= part.size(); i += 8 {
				if !yield(start+done+i, part[i:i+size]) {
					return
				}
			}
		}
	}
}

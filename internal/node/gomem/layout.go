package gomem

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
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

const maxSections = 256

// ErrNotGo is returned for a program that is not written in Go.
var ErrNotGo = errors.New("it is not a Go program")

// executable is what the headers of an ELF file say. debug/elf's own parser is not meant for hostile files.
type executable struct {
	header   elf.Header64
	segments []elf.Prog64
	sections map[string]elf.Section64
}

func readExecutable(file io.ReaderAt) (executable, error) {
	var e executable
	h := &e.header
	if !decode(file, 0, h) || !bytes.HasPrefix(h.Ident[:], []byte(elf.ELFMAG)) || h.Phnum > maxSections || h.Shnum > maxSections || h.Shstrndx >= h.Shnum {
		return e, ErrNotGo
	}
	if machine := elf.Machine(h.Machine); machine != elf.EM_X86_64 && machine != elf.EM_AARCH64 {
		return e, errors.New("it is built for neither amd64 nor arm64")
	}
	sections := make([]elf.Section64, h.Shnum)
	e.segments, e.sections = make([]elf.Prog64, h.Phnum), map[string]elf.Section64{}
	if !decode(file, h.Phoff, e.segments) || !decode(file, h.Shoff, sections) {
		return e, ErrNotGo
	}
	for _, s := range sections {
		e.sections[cString(file, sections[h.Shstrndx].Off+uint64(s.Name), 32)] = s
	}
	return e, nil
}

// goVersion returns the minor version of Go that built the program.
func (e executable) goVersion(file io.ReaderAt) (minor int, err error) {
	const magic, flags, inlineStrings, version = "\xff Go buildinf:", 15, 2, 33
	var info [64]byte
	section, ok := e.sections[".go.buildinfo"]
	if !ok || !read(file, section.Off, info[:]) || !bytes.HasPrefix(info[:], []byte(magic)) {
		return 0, ErrNotGo
	}
	if _, err := fmt.Sscanf(string(info[version:]), "go1.%d", &minor); err != nil || info[flags]&inlineStrings == 0 || minor < oldestGo {
		return 0, fmt.Errorf("it was not built by a release of Go from 1.%d on", oldestGo)
	}
	return minor, nil
}

// offsetOf returns where in the file the byte is that was linked to be at an address.
func (e executable) offsetOf(address uint64) (uint64, bool) {
	for _, s := range e.segments {
		if elf.ProgType(s.Type) == elf.PT_LOAD && address-s.Vaddr < s.Filesz {
			return s.Off + address - s.Vaddr, true
		}
	}
	return 0, false
}

func decode[T *elf.Header64 | []elf.Prog64 | []elf.Section64](file io.ReaderAt, at uint64, to T) bool {
	return binary.Read(io.NewSectionReader(file, int64(at), int64(binary.Size(to))), binary.LittleEndian, to) == nil
}

// read reports whether it could fill the buffer.
func read(from io.ReaderAt, at uint64, buf []byte) bool {
	n, _ := from.ReadAt(buf, int64(at))
	return n == len(buf)
}

func cString(file io.ReaderAt, at uint64, limit int) string {
	buf := make([]byte, limit)
	n, _ := file.ReadAt(buf, int64(at))
	text, _, _ := bytes.Cut(buf[:n], []byte{0})
	return string(text)
}

// words is memory that is taken eight bytes at a time.
type words []byte

// at returns the word at an offset in bytes, or zero beyond the end.
func (w words) at(offset uint64) uint64 {
	if offset > uint64(len(w)) || uint64(len(w))-offset < 8 {
		return 0
	}
	return binary.LittleEndian.Uint64(w[offset:])
}

func (w words) size() uint64 { return uint64(len(w)) }

const (
	maxSites        = 20_000
	maxFunctionName = 256
	maxStackTable   = 4096
)

// functions is the place in the file of the tables with which the Go runtime walks stacks. Stripping leaves them.
type functions struct {
	// These are offsets in the file.
	names, pcTables, records, entries, buckets uint64
	// These are addresses as linked.
	text, minPC, maxPC uint64
	// quantum is the size of the smallest instruction.
	quantum uint64

	sites map[uint64]site
}

// site is a place in a function. It is zero for an address that is in none.
type site struct {
	function string
	// frame is how far the function has moved the stack pointer by then, and args the size of its arguments.
	frame, args uint64
}

// at looks up an address as linked.
func (f *functions) at(file io.ReaderAt, pc uint64) site {
	if pc < f.minPC || pc >= f.maxPC {
		return site{}
	}
	s, known := f.sites[pc]
	if !known {
		if len(f.sites) >= maxSites {
			clear(f.sites)
		}
		s = f.lookUp(file, pc)
		f.sites[pc] = s
	}
	return s
}

// lookUp does what runtime.findfunc does.
func (f *functions) lookUp(file io.ReaderAt, pc uint64) site {
	const bucketCovers, subBucketCovers = 4096, 256
	u32 := func(b []byte) uint64 { return uint64(binary.LittleEndian.Uint32(b)) }
	var bucket [4 + bucketCovers/subBucketCovers]byte
	var entries [8 * 32]byte
	var record [20]byte

	x := pc - f.minPC
	if !read(file, f.buckets+x/bucketCovers*uint64(len(bucket)), bucket[:]) ||
		!read(file, f.entries+8*(u32(bucket[:])+uint64(bucket[4+x%bucketCovers/subBucketCovers])), entries[:]) {
		return site{}
	}
	entry := entries[:]
	for len(entry) > 8 && f.text+u32(entry[8:]) <= pc {
		entry = entry[8:]
	}
	if !read(file, f.records+u32(entry[4:]), record[:]) || u32(record[:]) != u32(entry) {
		return site{}
	}
	frame, ok := f.valueAt(file, u32(record[16:]), pc-f.text-u32(entry))
	if !ok {
		return site{}
	}
	args := max(int32(u32(record[8:])), 0) // negative if it is not known
	return site{function: cString(file, f.names+u32(record[4:]), maxFunctionName), frame: frame, args: uint64(args)}
}

// valueAt does what runtime.pcvalue does: a table is pairs of a change in the value and a distance in the code.
func (f *functions) valueAt(file io.ReaderAt, table, offset uint64) (uint64, bool) {
	var buf [maxStackTable]byte
	n, _ := file.ReadAt(buf[:], int64(f.pcTables+table))
	value, end := int64(-1), uint64(0)
	for rest := buf[:n]; ; {
		change, a := binary.Varint(rest)
		if a <= 0 || change == 0 {
			return 0, false
		}
		distance, b := binary.Uvarint(rest[a:])
		if b <= 0 {
			return 0, false
		}
		if value, end, rest = value+change, end+distance*f.quantum, rest[a+b:]; offset < end {
			return uint64(value), value >= 0 && value <= maxStack
		}
	}
}

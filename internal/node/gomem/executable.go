package gomem

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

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

// Package gomem reads the goroutines of another Go program from /proc/PID/mem, without stopping or signalling it.
//
// The program and its executable are not trusted, and its memory changes while it is read. So every length, count and
// depth has a bound, and a stack counts only if it unwinds to its very end. No byte of that memory is handed out: only
// the names of functions, which come from the executable, and which of the caller's own names a frame points at.
package gomem

import (
	"debug/elf"
	"errors"
	"io"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"
)

const (
	maxPrograms = 16
	// maxReads bounds the reads of the heap in one look, each of which takes a few microseconds.
	maxReads = 8_000
	// retryAfter is how soon a failed search for an executable's layout is repeated. Its program may have been starting.
	retryAfter = 5 * time.Second
)

// A Cache keeps what was learnt of executables. It holds no file open, as that would keep a filesystem from being
// unmounted. The zero value is ready for use, also concurrently.
type Cache struct {
	mu       sync.Mutex
	programs map[fileID]*program
}

type fileID struct {
	device, inode uint64
	changed       syscall.Timespec
}

type program struct {
	// mu is held for the whole of a look.
	mu       sync.Mutex
	exe      executable
	layout   *layout
	err      error
	searched time.Time
}

// A Process reads a running program for the length of one Cache.Look. Any of its methods can block in the kernel.
type Process struct {
	*layout
	file, memory io.ReaderAt
	// bias is how far from its linked address the executable is loaded.
	bias uint64

	reads      int
	arenaTable uint64
	arenas     map[uint64]uint64
	spans      map[uint64]span
	scratch    words
}

// Look calls f with the process, which is valid only until f returns.
func (c *Cache) Look(pid int, f func(*Process) error) error {
	dir := "/proc/" + strconv.Itoa(pid)
	memory, err := os.Open(dir + "/mem")
	if errors.Is(err, os.ErrPermission) {
		return errors.New("reading its memory is forbidden; that takes CAP_SYS_PTRACE, and Yama or a security module can deny it")
	} else if err != nil {
		return err
	}
	defer memory.Close()
	file, err := os.Open(dir + "/exe")
	if err != nil {
		return err
	}
	defer file.Close()
	auxv, err := os.ReadFile(dir + "/auxv")
	if err != nil {
		return err
	}
	var stat syscall.Stat_t
	if err := syscall.Fstat(int(file.Fd()), &stat); err != nil {
		return err
	}
	return c.program(fileID{stat.Dev, stat.Ino, stat.Ctim}).look(file, memory, entryPoint(auxv), f)
}

func (c *Cache) program(id fileID) *program {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.programs[id] == nil {
		if c.programs == nil || len(c.programs) >= maxPrograms {
			c.programs = map[fileID]*program{}
		}
		c.programs[id] = &program{}
	}
	return c.programs[id]
}

func (prog *program) look(file, memory io.ReaderAt, entry uint64, f func(*Process) error) error {
	prog.mu.Lock()
	defer prog.mu.Unlock()
	search := prog.layout == nil && !errors.Is(prog.err, ErrNotGo) && time.Since(prog.searched) >= retryAfter
	if search {
		prog.searched = time.Now()
		prog.exe, prog.err = readExecutable(file)
	}
	p := &Process{file: file, memory: memory, arenas: map[uint64]uint64{}, spans: map[uint64]span{}, scratch: make(words, maxObject)}
	if elf.Type(prog.exe.header.Type) == elf.ET_DYN {
		p.bias = entry - prog.exe.header.Entry
	}
	if search && prog.err == nil {
		prog.layout, prog.err = p.findLayout(prog.exe)
	}
	if prog.err != nil {
		return prog.err
	}
	p.layout, p.arenaTable = prog.layout, p.word(prog.layout.heap.arenas+p.bias)
	return f(p)
}

// entryPoint returns AT_ENTRY.
func entryPoint(auxv words) uint64 {
	const atEntry = 9
	for i := uint64(0); i < auxv.size(); i += 16 {
		if auxv.at(i) == atEntry {
			return auxv.at(i + 8)
		}
	}
	return 0
}

// word returns the word at an address, or zero if it cannot be read.
func (p *Process) word(address uint64) uint64 {
	w := p.scratch[len(p.scratch)-8:]
	if !read(p.memory, address, w) {
		return 0
	}
	return w.at(0)
}

// spend reports whether the look can afford another read of the heap.
func (p *Process) spend() bool {
	p.reads++
	return p.reads <= maxReads
}

// Package gomem reads the goroutines of another Go program from /proc/PID/mem, without stopping or signalling it.
//
// The program and its executable are not trusted, and its memory changes while it is read. So every length, count and
// depth has a bound, and a stack counts only if it unwinds to its very end. No byte of that memory is handed out: only
// the names of functions, which come from the executable, and which of the caller's own names a frame points at.
package gomem

import (
	"debug/elf"
	"errors"
	"hash/maphash"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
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

const (
	maxGoroutines = 20_000
	maxFrames     = 128
	maxAllFrames  = 60_000
	maxStack      = 128 << 10
	maxAllStacks  = 16 << 20
	maxChannels   = 8
)

// Goroutine is one that waits, or is in a system call.
type Goroutine struct {
	// Parent is zero before Go 1.21.
	ID, Parent uint64
	// Wait is its state, as a recent Go prints it.
	Wait string
	// CreatedBy is the function with the go statement.
	CreatedBy string
	Frames    []Frame // innermost first, without the functions that were inlined
	// Place is equal for stacks that are at the same instructions. In a system call, where a stack cannot move, all its
	// bytes count, so that a loop over many files is not taken for one call.
	Place uint64

	// channels is the head of the list of those that it waits for, and semaphore that of a lock or a WaitGroup.
	address, channels, semaphore uint64
	stack                        words
}

// Frame is a call on a stack.
type Frame struct {
	Function     string
	args, locals words
}

// waits has the functions that park a goroutine. Unlike the runtime's numbers for the states, they seldom change.
var waits = map[string]string{
	"runtime.selectgo":                "select",
	"runtime.block":                   "select (no cases)",
	"runtime.chanrecv":                "chan receive",
	"runtime.chansend":                "chan send",
	"runtime.netpollblock":            "IO wait",
	"time.Sleep":                      "sleep",
	"runtime.semacquire1":             "semacquire",
	"sync.runtime_notifyListWait":     "sync.Cond.Wait",
	"sync.(*WaitGroup).Wait":          "sync.WaitGroup.Wait",
	"sync.(*Mutex).lockSlow":          "sync.Mutex.Lock",
	"internal/sync.(*Mutex).lockSlow": "sync.Mutex.Lock",
	"sync.runtime_SemacquireMutex":    "sync.Mutex.Lock",
	"sync.runtime_SemacquireRWMutexR": "sync.RWMutex.RLock",
	"sync.(*RWMutex).Lock":            "sync.RWMutex.Lock",
}

var placeSeed = maphash.MakeSeed()

// Goroutines returns those that stood still while they were read, oldest slot first. With an error it returns some.
func (p *Process) Goroutines() ([]Goroutine, error) {
	list, count := p.word(p.allGs+p.bias), p.word(p.allGs+p.bias+8)
	all := make(words, 8*min(count, maxGoroutines))
	if count == 0 || !read(p.memory, list, all) {
		return nil, errors.New("its list of goroutines cannot be read")
	}
	var found []Goroutine
	var frames, bytes int
	for i := uint64(0); i < all.size() && frames < maxAllFrames && bytes < maxAllStacks; i += 8 {
		g, ok := p.goroutineAt(all.at(i))
		if frames, bytes = frames+len(g.Frames), bytes+len(g.stack); ok {
			found = append(found, g)
		}
	}
	switch {
	case count > maxGoroutines || frames >= maxAllFrames || bytes >= maxAllStacks:
		return found, errors.New("it has too many goroutines to read them all")
	case len(found) == 0: // The runtime's own always wait.
		return nil, errors.New("none of its stacks is laid out as expected")
	}
	return found, nil
}

func (p *Process) goroutineAt(address uint64) (g Goroutine, ok bool) {
	const inSyscall, waiting, beingScanned = 3, 4, 0x1000
	raw, again := p.scratch[:gSize], p.scratch[gSize:2*gSize]
	if !read(p.memory, address, raw) || raw.at(gSelf) != address {
		return g, false
	}
	statusOf := func(g words) uint32 { return uint32(g.at(p.status)) &^ beingScanned }
	g = Goroutine{ID: raw.at(p.id), Wait: "waiting", address: address, channels: raw.at(p.waiting)}
	saved := uint64(gSP)
	switch statusOf(raw) {
	case waiting:
	case inSyscall:
		g.Wait, saved = "syscall", p.syscallSP
	default:
		return g, false
	}
	sp, pc, top := raw.at(saved), raw.at(saved+gPC-gSP), raw.at(gStackHigh)
	if sp < raw.at(gStackLow) || sp >= top || top-sp > maxStack {
		return g, false
	}
	g.stack = make(words, top-sp)
	if !read(p.memory, sp, g.stack) || !read(p.memory, address, again) || statusOf(again) != statusOf(raw) ||
		again.at(p.id) != g.ID || again.at(saved) != sp || again.at(saved+gPC-gSP) != pc {
		return g, false
	}
	if p.parent != 0 {
		g.Parent = raw.at(p.parent)
	}
	g.CreatedBy = p.functions.at(p.file, raw.at(p.createdAt)-p.bias-1).function
	if !p.unwind(&g, pc) {
		return g, false
	}
	if g.Wait == "syscall" {
		g.Place = maphash.Bytes(placeSeed, g.stack)
	}
	for _, f := range g.Frames[:min(len(g.Frames), 7)] {
		if wait, ok := waits[f.Function]; ok && statusOf(raw) == waiting {
			g.Wait = wait
		}
		if f.Function == "runtime.semacquire1" {
			g.semaphore = f.args.at(0)
		}
	}
	return g, true
}

// unwind goes by the size of each frame, as the runtime does. It reports whether that led to the end of the stack.
func (p *Process) unwind(g *Goroutine, pc uint64) bool {
	var frames [maxFrames]Frame
	var place maphash.Hash
	place.SetSeed(placeSeed)
	var sp, calleeArgsEnd uint64
	for n := range frames {
		at := p.functions.at(p.file, pc-p.bias-1) // within the call
		if at.function == "runtime.goexit" {
			g.Frames, g.Place = slices.Clone(frames[:n]), place.Sum64()
			return n > 0
		}
		maphash.WriteComparable(&place, pc)
		// The arguments lie in the caller's frame, above a word with a return address.
		end := sp + at.frame
		args := end + 8
		if at.function == "" || args > g.stack.size() {
			return false
		}
		argsEnd := min(args+at.args, g.stack.size())
		frames[n] = Frame{Function: at.function, locals: g.stack[min(calleeArgsEnd, end):end], args: g.stack[args:argsEnd]}
		if calleeArgsEnd = argsEnd; p.linkRegister {
			pc, sp = g.stack.at(sp), end
		} else {
			pc, sp = g.stack.at(end), args
		}
	}
	return false
}

// Locked reports whether the goroutine waits for a Mutex or an RWMutex.
func (g Goroutine) Locked() bool { return strings.HasSuffix(g.Wait, "Lock") }

// A Target is the channels, the lock or the WaitGroup that a goroutine waits for.
type Target struct{ addresses []uint64 }

// TargetOf returns what the goroutine waits for, which is nothing in a sleep or a system call.
func (p *Process) TargetOf(g Goroutine) (t Target) {
	switch {
	case g.semaphore == 0:
		sudog := p.scratch[:p.channel+8]
		for next := g.channels; len(t.addresses) < maxChannels && read(p.memory, next, sudog) && sudog.at(0) == g.address; next = sudog.at(p.waitLink) {
			t.addresses = append(t.addresses, sudog.at(p.channel))
		}
	case g.Wait == "sync.Mutex.Lock":
		t.addresses = []uint64{g.semaphore - 4}
	case g.Wait == "sync.RWMutex.RLock":
		t.addresses = []uint64{g.semaphore - 12}
	case g.Wait == "sync.RWMutex.Lock": // for its readers, or for another writer
		t.addresses = []uint64{g.semaphore - 8, g.semaphore - 4}
	default:
		t.addresses = []uint64{g.semaphore - 8}
	}
	t.addresses = slices.DeleteFunc(t.addresses, func(address uint64) bool { return address < pageSize })
	return t
}

// Overlaps reports whether two goroutines wait for the same thing.
func (t Target) Overlaps(other Target) bool {
	return slices.ContainsFunc(t.addresses, func(a uint64) bool { return slices.Contains(other.addresses, a) })
}

// PointsAt reports whether the frame has the target's address, as one does that is yet to unlock it or send on it.
func (f Frame) PointsAt(t Target) bool {
	for _, part := range []words{f.args, f.locals} {
		for i := uint64(0); i < part.size(); i += 8 {
			if slices.Contains(t.addresses, part.at(i)) {
				return true
			}
		}
	}
	return false
}

package gomem

import (
	"encoding/binary"
	"io"
)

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

package proc

import "golang.org/x/sys/unix"

var archOperands = map[int]operand{unix.SYS_FSTAT: byDescriptor, unix.SYS_FSTATAT: byPathAt, unix.SYS_RENAMEAT: byPathAt}

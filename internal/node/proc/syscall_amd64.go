package proc

import "golang.org/x/sys/unix"

var archOperands = map[int]operand{
	unix.SYS_FSTAT: byDescriptor, unix.SYS_NEWFSTATAT: byPathAt, unix.SYS_RENAMEAT: byPathAt,
	unix.SYS_OPEN: byPath, unix.SYS_CREAT: byPath, unix.SYS_STAT: byPath, unix.SYS_LSTAT: byPath,
	unix.SYS_ACCESS: byPath, unix.SYS_READLINK: byPath, unix.SYS_MKDIR: byPath, unix.SYS_RMDIR: byPath,
	unix.SYS_UNLINK: byPath, unix.SYS_RENAME: byPath, unix.SYS_CHMOD: byPath, unix.SYS_CHOWN: byPath,
	unix.SYS_LCHOWN: byPath,
}

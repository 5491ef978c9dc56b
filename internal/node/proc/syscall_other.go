//go:build !amd64 && !arm64

package proc

var archOperands map[int]operand

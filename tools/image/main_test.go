package main

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

// program writes the smallest file that passes for a program of a machine, with one segment of a kind.
func program(t *testing.T, machine elf.Machine, segment elf.ProgType) string {
	t.Helper()
	header := elf.Header64{Machine: uint16(machine), Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var b bytes.Buffer
	_ = binary.Write(&b, binary.LittleEndian, header)
	_ = binary.Write(&b, binary.LittleEndian, elf.Prog64{Type: uint32(segment)})
	path := filepath.Join(t.TempDir(), "crilens")
	if err := os.WriteFile(path, b.Bytes(), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestPushedAndWrittenImagesAreTheSame(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	t.Setenv("HOME", t.TempDir())
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	reference, folder := server.Listener.Addr().String()+"/crilens:v1", t.TempDir()
	binaries := []string{program(t, elf.EM_X86_64, elf.PT_LOAD), program(t, elf.EM_AARCH64, elf.PT_LOAD)}
	if err := run(reference, binaries, "", true); err != nil {
		t.Fatal(err)
	}
	if err := run(reference, binaries, folder, false); err != nil {
		t.Fatal(err)
	}

	pushed := must(remote.Index(must(name.NewTag(reference))))
	if err := validate.Index(pushed); err != nil {
		t.Error(err)
	}
	var platforms []string
	for _, m := range must(pushed.IndexManifest()).Manifests {
		platforms = append(platforms, m.Platform.String())
	}
	if got := strings.Join(platforms, " "); got != "linux/amd64 linux/arm64" {
		t.Errorf("platforms = %s", got)
	}
	written := must(must(layout.ImageIndexFromPath(folder)).IndexManifest()).Manifests
	if len(written) != 1 || written[0].Digest != must(pushed.Digest()) {
		t.Errorf("the layout has %v, want the pushed index", written)
	}
}

func TestRefusals(t *testing.T) {
	for want, args := range map[string][]string{
		"is not REGISTRY/NAME:TAG": {"crilens", program(t, elf.EM_X86_64, elf.PT_LOAD)},
		"needs a C library":        {"localhost:1/crilens:v1", program(t, elf.EM_X86_64, elf.PT_INTERP)},
		"neither amd64 nor arm64":  {"localhost:1/crilens:v1", program(t, elf.EM_RISCV, elf.PT_LOAD)},
		"not a Linux program":      {"localhost:1/crilens:v1", "main.go"},
	} {
		if err := run(args[0], args[1:], t.TempDir(), false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want %s", err, want)
		}
	}
}

package registry

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/rand"
	_ "crypto/sha256" // the digests' algorithm
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/opencontainers/go-digest"
)

// Layer is a layer of an image.
type Layer struct {
	blob   []byte
	diffID digest.Digest
}

// Size is the number of bytes that a pull downloads for the layer.
func (l Layer) Size() int64 { return int64(len(l.blob)) }

// File is an entry of a layer. Its folders are implied; a Path that ends in a slash is a folder open to all.
type File struct {
	Path    string
	Content []byte
	// LinkTo makes it a hard link to an earlier file.
	LinkTo string
}

// NewLayer packs files, which anybody may read and run.
func NewLayer(files ...File) Layer {
	var blob bytes.Buffer
	compressed, _ := gzip.NewWriterLevel(&blob, gzip.BestSpeed)
	var plain bytes.Buffer
	archive := tar.NewWriter(&plain)
	for _, file := range files {
		header := &tar.Header{Name: strings.TrimPrefix(file.Path, "/"), Mode: 0o755, Size: int64(len(file.Content))}
		if file.LinkTo != "" {
			header.Typeflag, header.Linkname = tar.TypeLink, strings.TrimPrefix(file.LinkTo, "/")
		} else if strings.HasSuffix(file.Path, "/") {
			header.Typeflag, header.Mode = tar.TypeDir, 0o1777
		}
		if err := archive.WriteHeader(header); err != nil {
			panic(fmt.Sprintf("layer entry %q: %v", file.Path, err))
		}
		// Writes to memory do not fail.
		_, _ = archive.Write(file.Content)
	}
	_ = archive.Close()
	_, _ = compressed.Write(plain.Bytes())
	_ = compressed.Close()
	return Layer{blob: blob.Bytes(), diffID: digest.FromBytes(plain.Bytes())}
}

// RandomLayer is a layer of about size bytes that no node has yet.
func RandomLayer(size int) Layer {
	content := make([]byte, size)
	_, _ = rand.Read(content)
	return NewLayer(File{Path: "/data/" + rand.Text(), Content: content})
}

// ManyFilesLayer is a layer that is quick to download and slow to unpack or copy: count empty files under dir.
func ManyFilesLayer(dir string, count int) Layer {
	files := []File{{Path: dir + "/" + rand.Text()}}
	for i := 1; i < count; i++ {
		files = append(files, File{Path: fmt.Sprintf("%s/%d/%d", dir, i/1000, i)})
	}
	return NewLayer(files...)
}

// BusyboxLayer is a root filesystem made from a static busybox. Its commands are hard links, so that /proc shows each
// under its own name.
func BusyboxLayer(busybox string) (Layer, error) {
	program, err := os.ReadFile(busybox)
	if err != nil {
		return Layer{}, err
	}
	commands, err := exec.Command(busybox, "--list").Output()
	if err != nil {
		return Layer{}, fmt.Errorf("%s --list: %w", busybox, err)
	}
	files := []File{
		{Path: "/tmp/"},
		{Path: "/etc/passwd", Content: []byte("root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")},
		{Path: "/etc/group", Content: []byte("root:x:0:\nnogroup:x:65534:\n")},
		{Path: "/bin/busybox", Content: program},
	}
	for command := range strings.FieldsSeq(string(commands)) {
		if command != "busybox" {
			files = append(files, File{Path: "/bin/" + command, LinkTo: "/bin/busybox"})
		}
	}
	return NewLayer(files...), nil
}

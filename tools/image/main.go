// Command image packs static crilens binaries into one multi-architecture container image, without a container engine.
//
//	image [-o FOLDER] [-push] NAME:TAG BINARY...
//
// The image has no base and no timestamps, so the same binaries give the same digest.
package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

var architectures = map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}

func main() {
	folder := flag.String("o", "", "write an OCI layout to this `folder`")
	push := flag.Bool("push", false, "push the image, with the credentials of \"docker login\" or \"podman login\"")
	flag.Parse()
	if flag.NArg() < 2 || *folder == "" && !*push {
		fmt.Fprintln(os.Stderr, "usage: image [-o FOLDER] [-push] NAME:TAG BINARY...")
		os.Exit(2)
	}
	if err := run(flag.Arg(0), flag.Args()[1:], *folder, *push); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(reference string, binaries []string, folder string, push bool) error {
	// Without a registry in its name, the image would go to Docker Hub.
	tag, err := name.NewTag(reference, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("%q is not REGISTRY/NAME:TAG: %w", reference, err)
	}
	index := mutate.IndexMediaType(empty.Index, types.OCIImageIndex)
	for _, binary := range binaries {
		entry, err := pack(binary, tag.TagStr())
		if err != nil {
			return fmt.Errorf("%s: %w", binary, err)
		}
		index = mutate.AppendManifests(index, entry)
	}
	if folder != "" {
		path, err := layout.Write(folder, empty.Index)
		if err != nil {
			return err
		}
		names := map[string]string{"org.opencontainers.image.ref.name": tag.TagStr(), "io.containerd.image.name": reference}
		if err := path.AppendIndex(index, layout.WithAnnotations(names)); err != nil {
			return err
		}
	}
	if push {
		if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
			return err
		}
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	fmt.Printf("%s@%s\n", reference, digest)
	return nil
}

// pack makes the image of one binary, for the architecture that its header names.
func pack(binary, version string) (entry mutate.IndexAddendum, err error) {
	program, err := os.ReadFile(binary)
	if err != nil {
		return entry, err
	}
	architecture, err := architectureOf(program)
	if err != nil {
		return entry, err
	}
	layer, err := layerOf(program)
	if err != nil {
		return entry, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &oci.ConfigFile{
		OS: "linux", Architecture: architecture, RootFS: oci.RootFS{Type: "layers"},
		Config: oci.Config{
			Entrypoint: []string{"crilens"},
			Env:        []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
			Labels: map[string]string{
				"org.opencontainers.image.source":   "https://github.com/crilens/crilens",
				"org.opencontainers.image.licenses": "Apache-2.0",
				"org.opencontainers.image.version":  version,
			},
		},
	})
	if err != nil {
		return entry, err
	}
	entry.Platform = &oci.Platform{OS: "linux", Architecture: architecture}
	entry.Add, err = mutate.AppendLayers(base, layer)
	return entry, err
}

func architectureOf(program []byte) (string, error) {
	file, err := elf.NewFile(bytes.NewReader(program))
	switch {
	case err != nil:
		return "", fmt.Errorf("not a Linux program: %w", err)
	case architectures[file.Machine] == "":
		return "", fmt.Errorf("built for %s, which is neither amd64 nor arm64", file.Machine)
	case slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }):
		return "", errors.New("needs a C library, and the image has none; build it with CGO_ENABLED=0")
	}
	return architectures[file.Machine], nil
}

func layerOf(program []byte) (oci.Layer, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	err := errors.Join(
		w.WriteHeader(&tar.Header{Name: "bin/", Typeflag: tar.TypeDir, Mode: 0o755}),
		// In /usr/bin or /usr/local/bin, "crilens install" would take it for one that the node's package manager placed.
		w.WriteHeader(&tar.Header{Name: "bin/crilens", Mode: 0o755, Size: int64(len(program))}),
	)
	_, writeErr := w.Write(program)
	if err := errors.Join(err, writeErr, w.Close()); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
}

package pulls

import (
	_ "crypto/sha256" // digests are computed with whichever hashes are linked in
	"encoding/json"
	"slices"

	"github.com/opencontainers/image-spec/identity"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	// maxLayers is far more than any snapshotter can stack.
	maxLayers = 1024
	// maxLayerSize keeps the sum of the sizes that a manifest claims from overflowing.
	maxLayerSize = 1 << 44
)

// manifest is the layers of an image, lowest first.
type manifest struct {
	layers     []layer
	configured bool
}

type layer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
	// chain names the snapshot that the layer is unpacked into. It comes from the image's config.
	chain string
}

// parseManifest returns an empty manifest for a document that is none, or that is past the limits.
func parseManifest(document []byte) *manifest {
	var parsed struct {
		Layers []layer `json:"layers"`
	}
	badSize := func(l layer) bool { return l.Size < 0 || l.Size > maxLayerSize }
	if json.Unmarshal(document, &parsed) != nil || len(parsed.Layers) > maxLayers || slices.ContainsFunc(parsed.Layers, badSize) {
		return &manifest{}
	}
	return &manifest{layers: parsed.Layers}
}

// configure takes the layers' chain IDs from the image's config, and nothing else: it also holds the environment.
func (m *manifest) configure(document []byte) {
	m.configured = true
	var parsed struct {
		RootFS oci.RootFS `json:"rootfs"`
	}
	if json.Unmarshal(document, &parsed) != nil || len(parsed.RootFS.DiffIDs) != len(m.layers) {
		return
	}
	for i, chain := range identity.ChainIDs(parsed.RootFS.DiffIDs) {
		m.layers[i].chain = chain.String()
	}
}

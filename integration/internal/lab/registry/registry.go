// Package registry builds images in memory and serves them for pulling, as slowly or as badly as a test asks.
package registry

import (
	"bytes"
	"context"
	"net/http"
	"regexp"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Host is the registry's name on a lab node.
const Host = "registry.lab"

// Registry is the pull side of the OCI distribution API. A repository holds one image, under every tag.
// The zero value is ready to use.
type Registry struct {
	mu      sync.Mutex
	images  map[string]*Image
	standIn []Layer
}

// Add publishes an image.
func (r *Registry) Add(repository string, config oci.ImageConfig, layers ...Layer) *Image {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.add(repository, config, layers)
}

// StandIn serves an image of these layers, which only sleeps, for every repository that was not added.
func (r *Registry) StandIn(layers ...Layer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.standIn = layers
}

func (r *Registry) add(repository string, config oci.ImageConfig, layers []Layer) *Image {
	if r.images == nil {
		r.images = map[string]*Image{}
	}
	if config.Env == nil {
		config.Env = []string{"PATH=/bin"}
	}
	if config.Cmd == nil && config.Entrypoint == nil {
		config.Cmd = []string{"sh", "-c", `trap "exit 0" TERM; sleep 999999 & wait`}
	}
	r.images[repository] = newImage(Host+"/"+repository+":v1", config, layers)
	return r.images[repository]
}

func (r *Registry) find(repository string) *Image {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.images[repository] == nil && r.standIn != nil {
		return r.add(repository, oci.ImageConfig{}, r.standIn)
	}
	return r.images[repository]
}

var route = regexp.MustCompile(`^/v2/(.+)/(manifests|blobs)/([^/]+)$`)

func (r *Registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	// CRI-O asks here first, and sends a login only to a registry that has asked for one.
	if request.URL.Path == "/v2/" {
		askForLogin(w)
		return
	}
	match := route.FindStringSubmatch(request.URL.Path)
	if match == nil {
		http.NotFound(w, request)
		return
	}
	image, kind, wanted := r.find(match[1]), match[2], digest.Digest(match[3])
	if image == nil {
		http.NotFound(w, request)
		return
	}
	if user, password, _ := request.BasicAuth(); !image.admits(user, password) {
		askForLogin(w)
		return
	}
	if status := image.refused(); status != 0 {
		w.WriteHeader(status)
		return
	}
	if location := image.location(); location != "" {
		w.Header().Set("Location", location)
		w.WriteHeader(http.StatusTemporaryRedirect)
		return
	}
	serve := func(w http.ResponseWriter, mediaType string, blob []byte) {
		w.Header().Set("Content-Type", mediaType)
		http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(blob))
	}
	switch manifest := digest.FromBytes(image.manifest); {
	case kind == "manifests" && (wanted == manifest || wanted.Validate() != nil):
		if image.awaitManifest(request.Context()) == nil {
			w.Header().Set("Docker-Content-Digest", manifest.String())
			serve(w, oci.MediaTypeImageManifest, image.manifest)
		}
	case wanted == digest.FromBytes(image.config):
		serve(w, oci.MediaTypeImageConfig, image.config)
	case image.layers[wanted] != nil:
		serve(pacedWriter{w, request.Context(), image}, "application/octet-stream", image.layers[wanted])
	default:
		http.NotFound(w, request)
	}
}

func askForLogin(w http.ResponseWriter) {
	w.Header().Set("WWW-Authenticate", `Basic realm="lab"`)
	http.Error(w, "login required", http.StatusUnauthorized)
}

// pacedWriter sends a layer as its image's faults allow.
type pacedWriter struct {
	http.ResponseWriter
	ctx   context.Context
	image *Image
}

func (w pacedWriter) Write(data []byte) (written int, err error) {
	for written < len(data) {
		if err := http.NewResponseController(w.ResponseWriter).Flush(); err != nil {
			return written, err
		}
		granted, at, err := w.image.grant(w.ctx, len(data)-written)
		if err != nil {
			return written, err
		}
		time.Sleep(time.Until(at))
		n, err := w.ResponseWriter.Write(data[written : written+granted])
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

package host

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
)

// maxBundleFile is far more than a pod's spec can come to, which the API server limits to 1.5 MiB.
const maxBundleFile = 8 << 20

// shimEndpoint is where a shim listens, and the version of the task API that it speaks.
type shimEndpoint struct {
	Socket  string
	Version int
}

// readEndpoint reads a shim's endpoint from its bundle.
func readEndpoint(bundle string) (shimEndpoint, error) {
	data, err := proc.ReadFile(path.Join(bundle, "bootstrap.json"), maxBundleFile)
	if errors.Is(err, os.ErrNotExist) {
		data, err = proc.ReadFile(path.Join(bundle, "address"), maxBundleFile) // before containerd 2.0
	}
	if errors.Is(err, os.ErrNotExist) {
		return shimEndpoint{}, errors.New("it has not written its address")
	} else if err != nil {
		return shimEndpoint{}, err
	}
	return parseEndpoint(data)
}

func parseEndpoint(data []byte) (shimEndpoint, error) {
	params := struct {
		Version           int
		Address, Protocol string
	}{Version: 2, Protocol: "ttrpc"}
	if text := strings.TrimSpace(string(data)); !strings.HasPrefix(text, "{") {
		params.Address = text
	} else if err := json.Unmarshal(data, &params); err != nil {
		return shimEndpoint{}, fmt.Errorf("its bootstrap.json is malformed: %w", err)
	}
	socket := strings.TrimPrefix(params.Address, "unix://")
	switch {
	case params.Protocol != "ttrpc":
		return shimEndpoint{}, fmt.Errorf("it speaks %.20q rather than ttrpc", params.Protocol)
	case params.Version != 2 && params.Version != 3:
		return shimEndpoint{}, fmt.Errorf("it speaks version %d of the task API", params.Version)
	case !path.IsAbs(socket):
		return shimEndpoint{}, fmt.Errorf("its address %.120q is not a unix socket's path", params.Address)
	}
	return shimEndpoint{Socket: socket, Version: params.Version}, nil
}

// bundlePod returns the UID of the pod that a bundle was made for. It is the only link between a pod and a sandbox that
// is still being created, which the CRI does not list. A pod's own annotations can reach the spec, so only the keys that
// the bundle's maker overwrites are to be believed.
func bundlePod(bundle string, byCRIO bool) string {
	data, _ := proc.ReadFile(path.Join(bundle, "config.json"), maxBundleFile) // what cannot be read is no spec
	return parsePodUID(data, byCRIO)
}

func parsePodUID(data []byte, byCRIO bool) string {
	var spec struct {
		Annotations map[string]string `json:"annotations"`
	}
	if json.Unmarshal(data, &spec) != nil {
		return ""
	}
	if byCRIO {
		return spec.Annotations["io.kubernetes.pod.uid"]
	}
	if logs := spec.Annotations["io.kubernetes.cri.sandbox-log-directory"]; strings.Contains(logs, "_") {
		return logs[strings.LastIndexByte(logs, '_')+1:] // NAMESPACE_NAME_UID; early 1.6 has no key for the UID
	}
	return spec.Annotations["io.kubernetes.cri.sandbox-uid"]
}

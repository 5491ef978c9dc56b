package install

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crilens/crilens/systemd"
)

const (
	unitPath = "lib/kubelet.service"
	// kubeadmUnit is laid out like the one in kubeadm's packages. ROOT stands for the test's directory.
	kubeadmUnit = `[Service]
Environment="KUBELET_CONFIG_ARGS=--config=ROOT/kubelet/config.yaml"
EnvironmentFile=-ROOT/kubelet/kubeadm-flags.env
EnvironmentFile=-ROOT/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
`
	withConfig = "[Service]\nExecStart=/usr/bin/kubelet --config ROOT/kubelet/config.yaml"
	override   = "etc/kubelet.service.d/zz-crilens-endpoint.conf"
)

type tree map[string]string

func (files tree) plant(t *testing.T) (root string) {
	root = t.TempDir()
	for path, text := range files {
		must(t, writeFile(filepath.Join(root, path), []byte(strings.ReplaceAll(text, "ROOT", root)), 0o640))
	}
	return root
}

func readTree(t *testing.T, root string) tree {
	files := tree{}
	must(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		info, _ := d.Info()
		files[path] = info.Mode().String() + drafts{}.read(path)
		return err
	}))
	return files
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func layoutOf(t *testing.T, root string) *layout {
	t.Helper()
	l, err := readLayout([]string{root + "/etc", root + "/lib"}, nil)
	must(t, err)
	return l
}

func redirected(t *testing.T, root string) (*record, []string) {
	t.Helper()
	l, d := layoutOf(t, root), drafts{}
	r := &record{path: root + "/crilens/install.json", Node: systemd.Node{Link: systemd.Link, Runtime: l.RuntimeEndpoint}}
	must(t, l.redirect(d, runtimeEndpoint, l.RuntimeFrom, systemd.Link))
	if l.ImageEndpoint != l.RuntimeEndpoint {
		r.Image = l.ImageEndpoint
		must(t, l.redirect(d, imageEndpoint, l.ImageFrom, systemd.ImageLink))
	}
	must(t, r.apply(d))
	var paths []string
	for _, path := range slices.Sorted(maps.Keys(d)) {
		paths = append(paths, strings.TrimPrefix(path, root+"/"))
	}
	return r, paths
}

func TestRedirectAndRevert(t *testing.T) {
	for name, c := range map[string]struct {
		files   tree
		changes string
	}{
		"flag in the administrator's unit": {
			tree{"etc/kubelet.service": "[Service]\n# --container-runtime-endpoint=/old\nExecStart=/bin/kubelet \\\n  --container-runtime-endpoint \\\n  unix:///rt.sock \\\n  --v=2\n"},
			"etc/kubelet.service",
		},
		"flags in a package's unit": {
			tree{unitPath: "[Service]\nExecStart=/bin/kubelet --container-runtime-endpoint=unix:///rt.sock --image-service-endpoint=/img.sock\n"},
			override,
		},
		"flag in a package's Environment": {
			tree{unitPath: "[Service]\nEnvironment=A=1 \"ARGS=--v=2 --container_runtime_endpoint=/rt.sock\"\nExecStart=/bin/kubelet $ARGS\n"},
			override,
		},
		"flag from a variable": {
			tree{"etc/kubelet.service": "[Service]\nEnvironment=RT=/rt.sock\nExecStart=/bin/kubelet --container-runtime-endpoint=${RT}\n"},
			"etc/kubelet.service",
		},
		"flag in an environment file of several lines": {
			tree{unitPath: kubeadmUnit, "default/kubelet": "# a comment's quote\nKUBELET_EXTRA_ARGS='--v=2\n --container-runtime-endpoint=/rt.sock'", "kubelet/config.yaml": "kind: x\n"},
			"default/kubelet",
		},
		"older kubeadm": {
			tree{unitPath: kubeadmUnit, "kubelet/kubeadm-flags.env": `KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=unix:///rt.sock"`, "kubelet/config.yaml": `containerRuntimeEndpoint: ""`},
			"kubelet/kubeadm-flags.env",
		},
		"kubeadm with an instance config": {
			tree{unitPath: kubeadmUnit, "kubelet/config.yaml": "containerRuntimeEndpoint: unix:///rt.sock # ours\r\nkind: x\r\n", "kubelet/instance-config.yaml": `containerRuntimeEndpoint: "unix:///rt.sock"`},
			"kubelet/config.yaml kubelet/instance-config.yaml",
		},
		"kubeadm before the node joins": {
			tree{unitPath: kubeadmUnit},
			"default/kubelet",
		},
		"config file without the key": {
			tree{unitPath: withConfig, "kubelet/config.yaml": "kind: x"},
			"kubelet/config.yaml",
		},
		"JSON config with an image service": {
			tree{unitPath: withConfig, "kubelet/config.yaml": "{\n \"imageServiceEndpoint\": \"unix:///img.sock\"\n}"},
			"kubelet/config.yaml",
		},
		"drop-in folder": {
			tree{unitPath: withConfig + " --config-dir=ROOT/d", "kubelet/config.yaml": "kind: x", "d/10.conf": "containerRuntimeEndpoint: /rt.sock\nimageServiceEndpoint: /img.sock"},
			"d/zz-crilens.conf",
		},
		"drop-in that sorts last": {
			tree{unitPath: withConfig + " --config-dir=ROOT/d", "kubelet/config.yaml": "kind: x", "d/zzz.conf": "containerRuntimeEndpoint: /rt.sock"},
			"d/zzz.conf",
		},
	} {
		t.Run(name, func(t *testing.T) {
			root := c.files.plant(t)
			before := readTree(t, root)
			r, changed := redirected(t, root)
			if got := strings.Join(changed, " "); got != c.changes {
				t.Errorf("changed %s, want %s", got, c.changes)
			}
			l := layoutOf(t, root)
			if l.RuntimeEndpoint != systemd.Link || !IsOwn(l.ImageEndpoint) || (r.Image != "") != (l.ImageEndpoint == systemd.ImageLink) {
				t.Errorf("the kubelet would use %+v", l.Settings)
			}
			// As a later process would, from the journal alone.
			r, err := readRecord(r.path)
			must(t, err)
			_, err = r.revert(l.files())
			must(t, errors.Join(err, r.erase()))
			if after := readTree(t, root); !maps.Equal(before, after) {
				t.Errorf("before: %q\nafter: %q", before, after)
			}
		})
	}
}

func TestRevertKeepsLaterChanges(t *testing.T) {
	root := tree{unitPath: kubeadmUnit, "kubelet/config.yaml": "kind: x\n", "kubelet/kubeadm-flags.env": "KUBELET_KUBEADM_ARGS=--container-runtime-endpoint=unix:///rt.sock\n"}.plant(t)
	r, _ := redirected(t, root)
	// A kubeadm upgrade moves the flag's value into its two files.
	upgraded := tree{"kubeadm-flags.env": "KUBELET_KUBEADM_ARGS=--v=2\n", "config.yaml": "maxPods: 9\ncontainerRuntimeEndpoint: unix://LINK\n", "instance-config.yaml": "containerRuntimeEndpoint: unix://LINK\n"}
	for name, text := range upgraded {
		must(t, os.WriteFile(root+"/kubelet/"+name, []byte(strings.ReplaceAll(text, "LINK", systemd.Link)), 0o600))
	}
	_, err := r.revert(layoutOf(t, root).files())
	must(t, err)
	for name, text := range upgraded {
		if got := (drafts{}).read(root + "/kubelet/" + name); got != strings.ReplaceAll(text, "LINK", "/rt.sock") {
			t.Errorf("%s is %q", name, got)
		}
	}
}

func TestUnknownLayoutsAreRefused(t *testing.T) {
	for reason, files := range map[string]tree{
		"there is no kubelet.service":       {},
		"does not start the kubelet itself": {unitPath: "[Service]\nExecStart=/opt/start-kubelet.sh\n"},
		"cannot be read":                    {unitPath: withConfig, "kubelet/config.yaml": "a: [\n"},
		"neither a config file":             {unitPath: "[Service]\nExecStart=/bin/kubelet\n"},
	} {
		root := files.plant(t)
		l, err := readLayout([]string{root + "/etc", root + "/lib"}, nil)
		if err == nil {
			err = l.redirect(drafts{}, runtimeEndpoint, l.RuntimeFrom, systemd.Link)
		}
		if err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want %q", err, reason)
		}
	}
}

func TestCRIOKeepsTheSuffixThatTheKubeletLooksFor(t *testing.T) {
	if link := linkFor("/var/run/crio/crio.sock"); !strings.HasSuffix(link, "run/crio/crio.sock") || !IsOwn(link) {
		t.Errorf("the link is %s", link)
	}
	if link := linkFor("/run/containerd/containerd.sock"); link != systemd.Link {
		t.Errorf("the link is %s", link)
	}
}

package plugins

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/distribution/reference"
	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// unseenFor is the longest that a run may have gone unseen before its time limit, to count as having reached it.
	unseenFor = 15 * time.Second
	// rememberFor covers the back-off after the pull that follows a killed run.
	rememberFor = 2 * evidence.BackOff
)

// Credentials finds the image credential providers that the kubelet asks about a waiting pod's images, and follows their
// processes. It keeps nothing of a provider's arguments, and reads neither its environment nor its output.
type Credentials struct {
	// The kubelet reads its config only when it starts, so this is read once for each kubelet.
	kubelet   int
	providers []provider

	// runs are those of the last search, which ended at searched.
	runs     []run
	searched time.Time
	// killed has, by provider, when runs reached their time limit.
	killed map[string][]time.Time
}

// run is one process of a provider.
type run struct {
	provider string
	pid      int
	start    time.Duration // since boot
}

// Gather finds each step's Providers, and adds those that are running to Node.Plugins.
func (co *Credentials) Gather(_ context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	kubelet := in.Node.Kubelet
	if kubelet.PID == 0 || kubelet.ProviderConfig == "" || len(in.Steps) == 0 {
		return nil, nil
	}
	if co.kubelet != kubelet.PID {
		co.kubelet, co.providers, co.runs = kubelet.PID, readConfig(kubelet.ProviderConfig), nil
	}
	providers := co.providers
	if len(providers) == 0 {
		return nil, errors.New("the kubelet's credential providers cannot be read")
	}
	if len(co.runs) == 0 && !slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool { return len(usesOf(s.Subject, providers, nil)) > 0 }) {
		return nil, nil
	}
	co.note(findRuns(view, kubelet, providers), time.Now(), proc.BootTime())

	var plugins []evidence.Plugin
	for _, r := range co.runs {
		name := safetext.Name(r.provider)
		if !slices.ContainsFunc(plugins, func(older evidence.Plugin) bool { return older.Name == name }) {
			plugins = append(plugins, evidence.Plugin{Kind: evidence.CredentialProvider, Name: name, PID: r.pid})
		}
	}
	killed := maps.Clone(co.killed)
	return func(to *evidence.Inspection) {
		adding(plugins)(to)
		for i, s := range to.Steps {
			to.Steps[i].Providers = usesOf(s.Subject, providers, killed)
		}
	}, nil
}

// usesOf pairs the images that the kubelet sees to next with their providers.
func usesOf(s evidence.Subject, providers []provider, killed map[string][]time.Time) (uses []evidence.ProviderUse) {
	if s.Image == "" {
		return nil
	}
	images := []string{s.Image}
	if s.API != nil {
		for _, v := range s.API.Spec.Volumes {
			if v.Image != nil {
				images = append(images, v.Image.Reference)
			}
		}
	}
	for _, image := range images {
		for _, provider := range providers {
			if name := safetext.Name(provider.Name); provider.serves(image) {
				uses = append(uses, evidence.ProviderUse{Provider: name, Image: image, Killed: killed[name]})
			}
		}
	}
	return uses
}

// note takes in a search. A run that was there shortly before its time limit, and is gone after it, was killed.
func (co *Credentials) note(runs []run, at, boot time.Time) {
	for _, r := range co.runs {
		limit, name := boot.Add(r.start+evidence.ProviderLimit), safetext.Name(r.provider)
		if !slices.Contains(runs, r) && !at.Before(limit) && limit.Sub(co.searched) <= unseenFor {
			recent := slices.DeleteFunc(slices.Clone(co.killed[name]), func(t time.Time) bool { return at.Sub(t) > rememberFor })
			if co.killed == nil {
				co.killed = map[string][]time.Time{}
			}
			co.killed[name] = append(recent, limit)
		}
	}
	co.runs, co.searched = runs, at
}

// findRuns lists the kubelet's children that were started from a provider's file, oldest first.
func findRuns(view *proc.View, kubelet evidence.Kubelet, providers []provider) (runs []run) {
	for _, stat := range view.Children(kubelet.PID) {
		// A script comes after its interpreter, which may have one option.
		args := view.Args(stat.PID)
		for _, provider := range providers {
			if slices.Contains(args[:min(len(args), 3)], filepath.Join(kubelet.ProviderDir, provider.Name)) {
				runs = append(runs, run{provider.Name, stat.PID, stat.Start})
			}
		}
	}
	slices.SortFunc(runs, func(a, b run) int { return cmp.Compare(a.start, b.start) })
	return runs
}

// provider is an entry of the kubelet's CredentialProviderConfig. Its arguments and environment are not decoded.
type provider struct {
	Name     string   `yaml:"name"`
	Patterns []string `yaml:"matchImages"`
}

// readConfig takes a file or, as the kubelet does from 1.33, a directory of them. It leaves out what it cannot read, and
// gives no error, which could quote the file.
func readConfig(place string) (providers []provider) {
	files := []string{place}
	if entries, err := os.ReadDir(place); err == nil {
		files = nil
		for _, entry := range entries {
			if slices.Contains([]string{".json", ".yaml", ".yml"}, filepath.Ext(entry.Name())) {
				files = append(files, filepath.Join(place, entry.Name()))
			}
		}
	}
	for _, file := range files {
		var config struct {
			Providers []provider `yaml:"providers"`
		}
		if data, err := os.ReadFile(file); err == nil && yaml.Unmarshal(data, &config) == nil {
			providers = append(providers, config.Providers...)
		}
	}
	return providers
}

// serves reports whether the kubelet asks the provider about the image. A pattern's host has a glob for each label, its
// port must be equal, and its path is a prefix.
func (p provider) serves(image string) bool {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return false
	}
	labels, port, repository := splitImage(named.Name())
	return slices.ContainsFunc(p.Patterns, func(pattern string) bool {
		globs, wantedPort, prefix := splitImage(pattern)
		return port == wantedPort && strings.HasPrefix(repository, prefix) && slices.EqualFunc(globs, labels, func(glob, label string) bool {
			matched, _ := path.Match(glob, label) // a malformed pattern matches nothing
			return matched
		})
	})
}

func splitImage(name string) (labels []string, port, repository string) {
	address, repository, _ := strings.Cut(name, "/")
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host = address
	}
	return strings.Split(host, "."), port, repository
}

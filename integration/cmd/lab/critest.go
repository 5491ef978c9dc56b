package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/crilens/crilens/integration/internal/lab"
)

const critestReport = "/var/lib/lab/critest.json"

// critest runs the CRI validation suite against the runtime and through crilens, on two nodes at once, and fails if a
// spec passes only directly. Its args go to the suite. Busybox stands in for every image, so some specs fail both ways.
func critest(r *run, args []string) {
	program := filepath.Join(lab.Tool(r, "critest"), "critest")
	if lab.Runtime == lab.CRIO {
		// CRI-O 1.34 races with itself in these specs, so they fail by chance, also without crilens. In the second it
		// closes the terminal's stream without waiting until the output is copied.
		args = append([]string{"--ginkgo.skip=simultaneous RemoveImage calls|exec with tty=true"}, args...)
	}
	direct, proxied := lab.Start(r, lab.Options{WithoutCrilens: true}), lab.Start(r, lab.Options{})
	r.Logf("running critest directly and through crilens; a spec that needs a real image can take a minute to fail")
	directRun := startCritest(r, direct, program, lab.RuntimeSocket, args)
	proxiedRun := startCritest(r, proxied, program, lab.ProxySocket, args)
	want, got := directRun.results(r), proxiedRun.results(r)
	fmt.Fprintln(os.Stderr)

	var passed, lost int
	for _, spec := range slices.Sorted(maps.Keys(want)) {
		switch {
		case want[spec].State == "failed":
			fmt.Printf("fails directly (%s through crilens): %s\n", got[spec].State, spec)
		case want[spec].State != "passed":
		case got[spec].State == "passed":
			passed++
		default:
			lost++
			fmt.Printf("FAILS ONLY THROUGH CRILENS: %s\n%s\n", spec, got[spec].Failure.Message)
		}
	}
	fmt.Printf("%d specs pass directly, and %d of them pass through crilens\n", passed+lost, passed)
	if lost > 0 || passed == 0 {
		r.Errorf("critest does not pass through crilens as it does directly")
	}
}

type critestRun struct {
	node   *lab.Node
	cmd    *exec.Cmd
	output strings.Builder
}

func startCritest(r *run, n *lab.Node, program, socket string, args []string) *critestRun {
	// The kubelet would remove the suite's sandboxes, as pods that it does not know.
	n.Stop(lab.Kubelet)
	n.Registry.StandIn(n.Busybox)
	n.Mkdir("/var/lib/lab/tmp")
	c := &critestRun{node: n, cmd: n.Command(context.Background(), append([]string{
		program, "--runtime-endpoint=unix://" + socket, "--image-endpoint=unix://" + socket,
		"--ginkgo.seed=1", "--ginkgo.no-color", "--ginkgo.json-report=" + critestReport,
	}, args...)...)}
	c.cmd.Env = append(c.cmd.Env, "TMPDIR=/var/lib/lab/tmp")
	c.cmd.Stdout, c.cmd.Stderr = c, c
	if err := c.cmd.Start(); err != nil {
		r.Fatalf("starting critest: %v", err)
	}
	return c
}

// Write keeps the suite's output, and shows a dot for each spec that ends.
func (c *critestRun) Write(output []byte) (int, error) {
	fmt.Fprint(os.Stderr, strings.Repeat(".", bytes.Count(output, []byte("•"))))
	return c.output.Write(output)
}

// specReport is a part of Ginkgo's JSON report.
type specReport struct {
	ContainerHierarchyTexts           []string
	LeafNodeType, LeafNodeText, State string
	Failure                           struct{ Message string }
}

// results waits for the suite, and returns its specs by their full names.
func (c *critestRun) results(r *run) map[string]specReport {
	exit := c.cmd.Wait()
	var suites []struct{ SpecReports []specReport }
	if err := json.Unmarshal([]byte(c.node.Try("cat", critestReport).Stdout), &suites); err != nil {
		r.Fatalf("critest ended (%v) without a report:\n%s", exit, &c.output)
	}
	specs := map[string]specReport{}
	for _, suite := range suites {
		for _, spec := range suite.SpecReports {
			if spec.LeafNodeType == "It" {
				specs[strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " ")] = spec
			}
		}
	}
	return specs
}

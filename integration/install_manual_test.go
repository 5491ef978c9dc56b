package integration

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/crilens/crilens/integration/internal/lab"
)

// manual runs the sh blocks of a page under docs/ on a node, so that the page cannot drift from the product.
type manual struct {
	t *testing.T
	n *lab.Node
	// dir is where the commands run.
	dir    string
	blocks []string
	unused []string
	// variables has the lines so far that set one.
	variables string
}

// openManual takes pairs of an example in the page, such as a node's name, and what stands for it in the lab.
func openManual(t *testing.T, n *lab.Node, page string, examples ...string) *manual {
	t.Helper()
	m := &manual{t: t, n: n, dir: lab.Checkout(t)}
	text := strings.NewReplacer(append(examples, "sudo ", "", "\\\n", "")...).Replace(readText(t, filepath.Join(m.dir, "docs", page)))
	for _, match := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(text, -1) {
		m.blocks = append(m.blocks, match[1])
	}
	m.unused = slices.Clone(m.blocks)
	return m
}

// block returns the one block that has the words.
func (m *manual) block(words string) string {
	m.t.Helper()
	lacks := func(block string) bool { return !strings.Contains(block, words) }
	found := slices.DeleteFunc(slices.Clone(m.blocks), lacks)
	if len(found) != 1 {
		m.t.Fatalf("%d blocks of the page have %q", len(found), words)
	}
	m.unused = slices.DeleteFunc(m.unused, func(block string) bool { return block == found[0] })
	return found[0]
}

// run runs each command of the block that has the words, and returns their output.
func (m *manual) run(words string) (out string) {
	m.t.Helper()
	for line := range strings.Lines(m.block(words)) {
		if regexp.MustCompile(`^\w+=\$\(`).MatchString(line) {
			m.variables = line
			continue
		}
		out += m.n.Run("sh", "-ec", "cd \"$0\"\n"+m.variables+line, m.dir)
	}
	fmt.Fprint(m.t.Output(), m.block(words), out)
	return out
}

// requireAllRun fails if a block was left out, other than those that have one of the exceptions.
func (m *manual) requireAllRun(exceptions ...string) {
	m.t.Helper()
	for _, words := range exceptions {
		m.block(words)
	}
	for _, block := range m.unused {
		m.t.Errorf("no test runs these commands:\n%s", block)
	}
}

func requireMentions(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/view"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"crilens": main}) }

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata",
		RequireExplicitExec: true,
		Cmds:                map[string]func(*testscript.TestScript, bool, []string){"exits": exits, "serve": serve},
		Setup: func(env *testscript.Env) error {
			kept, err := filepath.Abs(keptHistory)
			env.Vars = slices.Concat(env.Vars, ownNode(env.WorkDir), []string{"TERM=xterm", "KEPT=" + kept})
			return err
		},
	})
}

// ownNode returns the variables that keep a command from this machine's own crilens, runtime and cluster.
func ownNode(dir string) []string {
	return []string{
		"CRILENS_CONFIG=" + os.DevNull, "CRILENS_ADMIN_SOCKET=" + dir + "/admin.sock", "CRILENS_HISTORY_DIR=" + dir + "/history",
		"CRILENS_RUNTIME_ENDPOINT=" + dir + "/runtime.sock", "CRILENS_IMAGE_ENDPOINT=" + dir + "/runtime.sock",
		"CRILENS_KUBECONFIG=" + dir + "/kubeconfig", "CRILENS_NODE_NAME=n1",
	}
}

// exits is "exits STATUS COMMAND...".
func exits(ts *testscript.TestScript, _ bool, args []string) {
	status := 0
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status, err = exit.ExitCode(), nil
	}
	ts.Check(err)
	if strconv.Itoa(status) != args[0] {
		ts.Fatalf("exit status %d, want %s", status, args[0])
	}
}

// serve is "serve FILE". It answers on the admin socket from a status in JSON, until the script ends.
func serve(ts *testscript.TestScript, _ bool, args []string) {
	var node fixedNode
	ts.Check(json.Unmarshal([]byte(ts.ReadFile(args[0])), &node.status))
	stop, err := node.serve(ts.Getenv("CRILENS_ADMIN_SOCKET"))
	ts.Check(err)
	ts.Defer(stop)
}

type fixedNode struct {
	admin.Source
	status view.Status
}

// serve answers on the socket until stop is called.
func (n fixedNode) serve(socket string) (stop func(), err error) {
	l, err := net.Listen("unix", socket)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- admin.Serve(ctx, l, n, nil) }()
	return func() { cancel(); <-done }, nil
}

func (n fixedNode) Status(_ context.Context, all bool) (view.Status, error) {
	status := n.status
	status.Pods = nil
	for _, pod := range n.status.Pods {
		if all || pod.Step != "" {
			status.Pods = append(status.Pods, pod)
		}
	}
	return status, nil
}

func (n fixedNode) Record(ctx context.Context, name string) (recording.Recording, error) {
	answer, err := n.Explain(ctx, name, view.Detail{})
	return recording.Recording{Answer: answer}, err
}

func (n fixedNode) Explain(_ context.Context, name string, detail view.Detail) (view.Explanation, error) {
	for _, pod := range n.status.Pods {
		if pod.Ref.String() == name {
			if !detail.Verbose {
				pod.Seen = nil
			}
			return view.Explanation{Header: n.status.Header, Pod: pod}, nil
		}
	}
	return view.Explanation{}, &view.NoSuchPod{Name: name, Near: []string{n.status.Pods[0].Ref.String()}}
}

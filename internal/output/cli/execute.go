// Package cli has what the commands crilens and kubectl-crilens share: their exit statuses, and the flag -o.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
)

type usageError struct{ error }

// Usage marks a mistake on the command line that only the command itself can detect.
func Usage(err error) error { return usageError{err} }

// Execute runs the command, and returns its exit status: 1 if it fails, and 2 on wrong usage. prepare runs once the
// command line is accepted, and report prints an error.
func Execute(ctx context.Context, root *cobra.Command, prepare func() error, report func(error)) int {
	root.SilenceErrors, root.SilenceUsage = true, true
	// Cobra has accepted the command, its flags and its arguments by the time it runs this hook.
	accepted := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		if accepted = err == nil; !accepted {
			return err
		}
		return prepare()
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	report(err)
	if !accepted || errors.As(err, new(usageError)) {
		fmt.Fprintf(os.Stderr, "Run \"%s --help\" for usage.\n", cmd.CommandPath())
		return 2
	}
	return 1
}

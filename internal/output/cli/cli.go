// Package cli has what the commands crilens and kubectl-crilens share: their exit statuses, and the flag -o.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/text/safetext"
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

// Format is the value of -o.
type Format string

// The formats.
const (
	Text Format = "text"
	JSON Format = "json"
)

func (f *Format) String() string { return string(*f) }
func (*Format) Type() string     { return "format" }

func (f *Format) Set(s string) error {
	if *f = Format(strings.ToLower(s)); *f != Text && *f != JSON {
		return errors.New("it is neither text nor json")
	}
	return nil
}

// LogsFlag adds --logs to a command. The function that it returns says whether text that may hold secrets is quoted.
func LogsFlag(cmd *cobra.Command, format *Format) func() bool {
	logs := cmd.Flags().Bool("logs", term.IsTerminal(int(os.Stdout.Fd())), "quote logs and messages, which may hold secrets, as on a terminal; never in JSON")
	return func() bool { return *logs && *format != JSON }
}

// Print writes an answer to standard output, as JSON or with text.
func Print[Answer any](f Format, answer Answer, text func(terminal.Screen, Answer) error) error {
	if f == JSON {
		return encoder("  ").Encode(answer)
	}
	return text(terminal.Detect(os.Stdout), answer)
}

// Watch returns the functions that write each answer of a watch, and each failure of its source to give one.
func Watch[Answer any](f Format, source string, text func(*terminal.Watch, Answer) error) (show func(Answer) error, fail func(time.Time, error) error) {
	if f == JSON {
		return func(answer Answer) error { return encoder("").Encode(answer) }, warn
	}
	frames := terminal.Detect(os.Stdout).Watch(source)
	return func(answer Answer) error { return text(frames, answer) }, frames.Fail
}

func warn(_ time.Time, err error) error {
	_, err = fmt.Fprintln(os.Stderr, "warning:", safetext.Message(err.Error()))
	return err
}

func encoder(indent string) *json.Encoder {
	e := json.NewEncoder(os.Stdout)
	e.SetEscapeHTML(false)
	e.SetIndent("", indent)
	return e
}

// WriteNewFile replaces no file and follows no link, as root may be writing in a directory such as /tmp.
func WriteNewFile(path, text string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.WriteString(text)
	if err = errors.Join(err, f.Close()); err != nil {
		_ = os.Remove(path) // half a report would pass for a whole one
	}
	return err
}

// CheckNewFile returns the error that WriteNewFile would, so that a command can fail before it does slow work.
func CheckNewFile(path string) error {
	if err := WriteNewFile(path, ""); err != nil {
		return err
	}
	return os.Remove(path)
}

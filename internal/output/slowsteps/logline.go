package slowsteps

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// maxList keeps the line within the 16 KiB at which container runtimes split one.
	maxList = 4 << 10
	// minKubeletWait leaves out the kubelet's short pause between any two calls.
	minKubeletWait = 0.1 // seconds
)

// logPhase writes the one line for a phase that had slow steps. Its message and keys are a public interface.
func (t *Tracker) logPhase(phase *timeline.Phase, slow []*slowStep, now time.Time) {
	// A start that has not ended waits for readiness, which may never come, and counts up to that wait.
	end, outcome := phase.End, "finished"
	if phase.Interrupted {
		outcome = "interrupted"
	}
	var steps, causes []string
	for _, s := range answers.StepViews(timeline.StepsOf(phase), now) {
		if s.Start.After(end) {
			end = s.Start
		}
		if s.Step != step.KubeletWait && s.Step != step.Readiness || s.Seconds >= minKubeletWait && s.Outcome != "" {
			steps = append(steps, fmt.Sprintf("%s:%.3f:%s", label(s.Step, s.Container), s.Seconds, cmp.Or(s.Outcome, "running")))
		}
	}
	for _, s := range slow {
		causes = append(causes, fmt.Sprintf("%s:%.3f:%s", label(s.Step, s.Container), s.Seconds, s.Cause.Code))
		if s.End().After(end) {
			end = s.End() // a call can outlast the start that a deletion interrupted
		}
	}
	longest := slices.MaxFunc(slow, func(a, b *slowStep) int { return cmp.Compare(a.Seconds, b.Seconds) })
	attrs := []slog.Attr{
		slog.String("phase", string(phase.Kind)), slog.String("pod", longest.Ref.String()), slog.String("uid", longest.Ref.UID),
		slog.String("node", t.Header(now).Node), slog.String("source", string(longest.Source)),
		slog.Time("began", phase.Began()), slog.Float64("seconds", end.Sub(phase.Began()).Round(time.Millisecond).Seconds()),
		slog.String("outcome", outcome), slog.String("step", string(longest.Step)), slog.String("cause", string(longest.Cause.Code)),
		slog.String("summary", safetext.Message(longest.Cause.Summary)),
		slog.String("slowSteps", safetext.Line(strings.Join(causes, ","), maxList)),
		slog.String("steps", safetext.Line(strings.Join(steps, ","), maxList)),
	}
	if t.Traced {
		attrs = append(attrs, slog.String("traceID", phase.Trace.String()))
	}
	t.Log.LogAttrs(context.Background(), slog.LevelInfo, "pod was slow", attrs...)
}

func label(name step.Name, container string) string {
	return strings.TrimSuffix(string(name)+"/"+container, "/")
}

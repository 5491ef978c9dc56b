package doctor

import (
	"errors"

	"github.com/crilens/crilens/internal/output/history"
)

// checkHistory only warns, as a history that cannot be written costs no call and no event.
func checkHistory(n *node) finding {
	const mend = `check that disk with "df %s" and "dmesg"; calls and events do not depend on it, and crilens keeps trying`
	switch {
	case n.cfg.History.MaxSize == 0:
		return found(skipped, "history.maxSize is 0, so none is kept")
	case errors.Is(n.historyErr, history.ErrNewerFormat):
		return found(warning, "nothing is recorded: %v", n.historyErr).try("upgrade crilens again, or move the files out of %s", history.Dir())
	case n.health.HistoryError != "":
		return found(warning, "it is not being written: %s", n.health.HistoryError).try(mend, history.Dir())
	case n.historyErr != nil:
		return found(warning, "it cannot be written: %v", n.historyErr).try(mend, history.Dir())
	}
	const mib = 1 << 20
	return found(good, "%s holds %.1f of at most %.0f MiB", history.Dir(), float64(n.historySize)/mib, float64(n.cfg.History.MaxSize)/mib)
}

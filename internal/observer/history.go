package observer

import (
	"time"

	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/metrics"
	"github.com/crilens/crilens/internal/output/slowsteps"
)

// keepHistory sends slow steps to the log and, unless it is switched off, to the history. Call stop after the loop.
func (o *observer) keepHistory() (stop func()) {
	o.slow.Outputs = slowsteps.Outputs{Log: o.log, Header: o.header, Traced: o.spans.Exporter != nil}
	if o.Config.History.MaxSize == 0 {
		return func() {}
	}
	o.history = history.NewWriter(o.HistoryDir, o.Config.History.MaxSize, o.log, func() { o.metrics.Dropped(metrics.DroppedHistory, 1) })
	o.slow.Record = o.history.Add
	return func() {
		o.slow.RecordRunning(time.Now())
		o.history.Close(flushLimit)
	}
}

func (o *observer) historyError() string {
	if o.history == nil {
		return ""
	}
	return text(o.history.Err())
}

package lab

import (
	"context"
	"fmt"
	"slices"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// Metrics is one scrape of crilens.
type Metrics struct {
	Text     string
	Families map[string]*dto.MetricFamily
}

// Metrics scrapes crilens, waiting for it to answer.
func (n *Node) Metrics() Metrics {
	n.t.Helper()
	var text strings.Builder
	n.Eventually("crilens serves its metrics", func() error {
		text.Reset()
		return n.get(context.Background(), "http://"+MetricsAddress+"/metrics", &text)
	})
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text.String()))
	n.check(err, "parsing metrics")
	return Metrics{text.String(), families}
}

// Sum adds up the series of a metric that have all the labels, each given as NAME=value. A histogram counts as its
// number of observations.
func (m Metrics) Sum(name string, labels ...string) (sum float64) {
	for _, series := range m.Families[name].GetMetric() {
		missing := slices.Clone(labels)
		for _, pair := range series.GetLabel() {
			missing = slices.DeleteFunc(missing, func(label string) bool { return label == pair.GetName()+"="+pair.GetValue() })
		}
		if len(missing) == 0 {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() + float64(series.GetHistogram().GetSampleCount())
		}
	}
	return sum
}

// WaitMetric waits until a Sum has reached a value.
func (n *Node) WaitMetric(atLeast float64, name string, labels ...string) {
	n.t.Helper()
	n.Eventually(fmt.Sprintf("%s%v is at least %v", name, labels, atLeast), func() error {
		if sum := n.Metrics().Sum(name, labels...); sum < atLeast {
			return fmt.Errorf("it is %v", sum)
		}
		return nil
	})
}

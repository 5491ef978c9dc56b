package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

const prometheusAddress = "127.0.0.1:9090"

type prometheus struct {
	t *testing.T
	n *lab.Node
}

// startPrometheus runs Prometheus with the shipped scrape job and rules, and with what a pod has to reach the API server.
func startPrometheus(t *testing.T, n *lab.Node) prometheus {
	t.Helper()
	n.Kubectl("create", "serviceaccount", "prometheus")
	n.Kubectl("create", "clusterrole", "prometheus", "--verb=list,watch", "--resource=nodes")
	n.Kubectl("create", "clusterrolebinding", "prometheus", "--clusterrole=prometheus", "--serviceaccount="+n.Namespace+":prometheus")
	const account = "/run/secrets/kubernetes.io/serviceaccount/"
	n.WriteFile(account+"token", strings.TrimSpace(n.Kubectl("create", "token", "prometheus")))
	n.WriteFile(account+"ca.crt", string(n.REST.CAData))
	n.WriteFile("/etc/prometheus.yaml", readText(t, deployPath(t, "prometheus.yaml"))+
		"global: {scrape_interval: 2s, evaluation_interval: 2s}\nrule_files: ["+deployPath(t, "chart/monitoring/alerts.yaml")+"]\n")
	_, err := n.Machine.Spawn("/var/log/lab/prometheus.log", []string{"KUBERNETES_SERVICE_HOST=" + lab.NodeIP, "KUBERNETES_SERVICE_PORT=6443"},
		filepath.Join(lab.Tool(t, "prometheus"), "prometheus"), "--config.file=/etc/prometheus.yaml", "--storage.tsdb.path=/run/prometheus",
		"--web.listen-address="+prometheusAddress, "--enable-feature=exemplar-storage")
	if err != nil {
		t.Fatal(err)
	}
	p := prometheus{t, n}
	p.waitSeries(`up{job="crilens", node="` + lab.NodeName + `"} == 1`)
	return p
}

func askPrometheus[T any](p prometheus, endpoint, query string) (T, error) {
	var answer struct {
		Data  T
		Error string
	}
	response, err := p.n.HTTP.Get("http://" + prometheusAddress + "/api/v1/" + endpoint + "?query=" + url.QueryEscape(query))
	if err != nil {
		return answer.Data, fmt.Errorf("%w\n%s", err, p.n.Log("prometheus"))
	}
	defer response.Body.Close()
	if err = json.NewDecoder(response.Body).Decode(&answer); err == nil && answer.Error != "" {
		err = errors.New(answer.Error)
	}
	return answer.Data, err
}

// waitSeries waits until the query has a result that is a number.
func (p prometheus) waitSeries(query string) {
	p.t.Helper()
	// The alert itself waits a minute.
	p.n.Within(lab.Patience+time.Minute, "Prometheus has "+query, func() error {
		data, err := askPrometheus[struct {
			Result []struct{ Value [2]json.RawMessage }
		}](p, "query", query)
		for _, series := range data.Result {
			if string(series.Value[1]) != `"NaN"` {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("it has %d series, and no number", len(data.Result)))
	})
}

func (p prometheus) requireDashboardData() {
	p.t.Helper()
	var dashboard struct {
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr string }
		}
	}
	if err := json.Unmarshal([]byte(readText(p.t, deployPath(p.t, "chart/monitoring/dashboard.json"))), &dashboard); err != nil || dashboard.Panels == nil {
		p.t.Fatalf("the dashboard has no panels: %v", err)
	}
	variables := strings.NewReplacer("$node", lab.NodeName, "$__rate_interval", "10m", "$__range", "3h", "offset 7d", "offset 1s")
	for _, panel := range dashboard.Panels {
		if panel.Type != "row" && panel.Targets == nil {
			p.t.Errorf("the panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			p.waitSeries(variables.Replace(target.Expr))
		}
	}
}

// requireExemplar checks that the duration of a pod's sandbox leads to the trace of its start.
func (p prometheus) requireExemplar(pod *corev1.Pod) {
	p.t.Helper()
	p.n.Eventually("an exemplar has the trace of "+pod.Name, func() error {
		data, err := askPrometheus[json.RawMessage](p, "query_exemplars", `crilens_step_duration_seconds_bucket{step="RunPodSandbox"}`)
		if want := `"trace_id":"` + strings.ReplaceAll(string(pod.UID), "-", "") + `"`; err != nil || !strings.Contains(string(data), want) {
			return errors.Join(err, fmt.Errorf("%s is not in %s", want, data))
		}
		return nil
	})
}

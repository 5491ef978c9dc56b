package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/crilens/crilens/integration/internal/lab"
)

// The tests in this file need no node.

func deployPath(t *testing.T, name string) string {
	return filepath.Join(lab.Checkout(t), "deploy", name)
}

func runTool(t *testing.T, tool string, args ...string) (string, error) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), filepath.Join(lab.Tool(t, tool), tool), args...).CombinedOutput()
	return string(out), err
}

func renderChart(t *testing.T, values string, args ...string) (string, error) {
	t.Helper()
	return runTool(t, "helm", append([]string{"template", "crilens", deployPath(t, "chart"), "--set", values}, args...)...)
}

const leastValues = "image=example.com/crilens:v1,nodeSelector.crilens=enabled"

func TestAlertRules(t *testing.T) {
	t.Parallel()
	if out, err := runTool(t, "promtool", "test", "rules", deployPath(t, "alerts_test.yaml")); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestChartRefusesBadValues(t *testing.T) {
	t.Parallel()
	for values, want := range map[string]string{
		"image=example.com/crilens:v1":                                                "set nodeSelector",
		"nodeSelector.crilens=enabled":                                                "set image",
		leastValues + ",nodeselector.a=b":                                             "nodeselector",
		leastValues + ",nodeSelector.a=true":                                          "/nodeSelector/a",
		leastValues + ",config.budgets.PullImage=300":                                 "/config/budgets/PullImage",
		leastValues + ",config.enforce.deadlines.PullImage=-1s":                       "/config/enforce/deadlines/PullImage",
		leastValues + ",config.nodeName=one-for-all":                                  "nodeName",
		leastValues + ",mode=watch":                                                   "/mode",
		leastValues + ",mode=observe,config.enforce.cancelOnDelete=true":              "can cut no call",
		leastValues + ",maxUnavailable=0":                                             "/maxUnavailable",
		leastValues + ",config.metricsAddress=:9465":                                  "different ports",
		leastValues + ",podMonitor.enabled=true":                                      "needs a config.metricsAddress",
		leastValues + ",podMonitor.enabled=true,config.metricsAddress=127.0.0.1:9464": "needs a config.metricsAddress",
	} {
		if out, err := renderChart(t, values); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %v, want an error with %q\n%s", values, err, want, out)
		}
	}
}

func TestChartAsksForLittle(t *testing.T) {
	t.Parallel()
	for values, capabilities := range map[string]int{leastValues: 3, "image=example.com/crilens:v1,mode=observe": 5} {
		out, err := renderChart(t, values)
		var set appsv1.DaemonSet
		if err != nil || yaml.UnmarshalStrict([]byte(out), &set) != nil || strings.Count(out, "\nkind: ") != 1 {
			t.Fatalf("want one DaemonSet and nothing else: %v\n%s", err, out)
		}
		pod := set.Spec.Template.Spec
		security := pod.Containers[0].SecurityContext
		mounts := slices.ContainsFunc(pod.Volumes, func(v corev1.Volume) bool { return v.EmptyDir == nil })
		if security.Privileged != nil || len(security.Capabilities.Add) != capabilities || mounts || *pod.AutomountServiceAccountToken {
			t.Errorf("the pod asks for more than docs/cluster.md says:\n%s", out)
		}
	}
}

func TestChartBringsAQuotaToGKE(t *testing.T) {
	t.Parallel()
	for namespace, want := range map[string]bool{"crilens": true, "kube-system": false} {
		out, err := renderChart(t, leastValues, "--kube-version=v1.34.1-gke.1829001", "--namespace", namespace)
		if err != nil || strings.Contains(out, "kind: ResourceQuota") != want {
			t.Errorf("in %s: %v\n%s", namespace, err, out)
		}
	}
}

func TestChartShipsTheMonitoringFilesUnchanged(t *testing.T) {
	t.Parallel()
	out, err := renderChart(t, leastValues+",prometheusRule.enabled=true", "--show-only", "templates/prometheusrule.yaml")
	var rule struct {
		Spec alertRules `json:"spec"`
	}
	if err != nil || yaml.Unmarshal([]byte(out), &rule) != nil || !reflect.DeepEqual(rule.Spec, readAlerts(t)) {
		t.Errorf("the PrometheusRule is not alerts.yaml: %v\n%s", err, out)
	}
	out, err = renderChart(t, leastValues+",dashboard.enabled=true", "--show-only", "templates/dashboard.yaml")
	var dashboard corev1.ConfigMap
	if err != nil || yaml.UnmarshalStrict([]byte(out), &dashboard) != nil || dashboard.Labels["grafana_dashboard"] != "1" ||
		dashboard.Data["crilens.json"] != readText(t, deployPath(t, "chart/monitoring/dashboard.json")) {
		t.Errorf("the ConfigMap is not dashboard.json: %v\n%s", err, out)
	}
}

func TestEveryAlertLinksToAHeading(t *testing.T) {
	t.Parallel()
	var causes []string
	code := regexp.MustCompile(`(?m) Code = "(.+)"$`)
	for _, m := range code.FindAllStringSubmatch(readText(t, filepath.Join(lab.Checkout(t), "internal/diagnose/cause.go")), -1) {
		causes = append(causes, m[1])
	}
	if len(causes) == 0 {
		t.Fatal("found no cause codes")
	}
	for _, group := range readAlerts(t).Groups {
		for _, rule := range group.Rules {
			_, link, _ := strings.Cut(rule.Annotations["runbook_url"], "/blob/main/")
			page, anchor, _ := strings.Cut(link, "#")
			text, anchors := readText(t, filepath.Join(lab.Checkout(t), page)), []string{anchor}
			if anchor == "{{ $labels.cause }}" {
				anchors = causes
			}
			for _, anchor := range anchors {
				if !regexp.MustCompile("(?mi)^#+ `?" + anchor + "`?$").MatchString(text) {
					t.Errorf("%s: %s has no heading %s", rule.Alert, page, anchor)
				}
			}
		}
	}
}

type alertRules struct {
	Groups []struct {
		Rules []struct {
			Alert       string            `json:"alert"`
			Expr        string            `json:"expr"`
			Annotations map[string]string `json:"annotations"`
		} `json:"rules"`
	} `json:"groups"`
}

func readAlerts(t *testing.T) (rules alertRules) {
	t.Helper()
	if err := yaml.Unmarshal([]byte(readText(t, deployPath(t, "chart/monitoring/alerts.yaml"))), &rules); err != nil || rules.Groups == nil {
		t.Fatalf("alerts.yaml has no rules: %v", err)
	}
	return rules
}

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

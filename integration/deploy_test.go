package integration

import (
	"encoding/json"
	"fmt"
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
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/yaml"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/internal/pod/step"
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
		leastValues + ",config.budgets.PulImage=5m":                                   "PulImage",
		leastValues + ",config.enforce.deadlines.VolumeSetup=5m":                      "VolumeSetup",
		leastValues + ",config.overrides[0].budgets.Pull=5m":                          "'Pull'",
		leastValues + ",env[0].name=CRILENS_HOST_ROOT":                                "the chart sets it",
		leastValues + ",env[0].name=A,env[0].value=1":                                 "/env/0/value",
		leastValues + ",envFrom[0].secret.name=a":                                     "/envFrom/0",
		leastValues + ",affinity.nodeaffinity.a=b":                                    "nodeaffinity",
		leastValues + ",podLabels.a=true":                                             "/podLabels/a",
		leastValues + ",scc=true":                                                     "/scc",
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

func renderPod(t *testing.T, values string, args ...string) corev1.PodTemplateSpec {
	t.Helper()
	out, err := renderChart(t, values, args...)
	var set appsv1.DaemonSet
	if err != nil || yaml.UnmarshalStrict([]byte(out), &set) != nil {
		t.Fatalf("%s %s: %v\n%s", values, args, err, out)
	}
	return set.Spec.Template
}

func TestChartPassesValuesToItsPod(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"proxy", "observe"} {
		pod := renderPod(t, leastValues+",mode="+mode+`,podLabels.team=node,podLabels.app\.kubernetes\.io/name=other,podAnnotations.a=b,`+
			"env[0].name=A,env[0].valueFrom.fieldRef.fieldPath=status.hostIP,envFrom[0].secretRef.name=otlp,config.budgets.pullimage=5m")
		c := pod.Spec.Containers[0]
		if pod.Labels["team"] != "node" || pod.Labels["app.kubernetes.io/name"] != "crilens" || pod.Annotations["a"] != "b" ||
			c.Env[len(c.Env)-1].ValueFrom.FieldRef.FieldPath != "status.hostIP" || c.EnvFrom[0].SecretRef.Name != "otlp" {
			t.Errorf("%s: %+v", mode, pod)
		}
	}
	// "helm upgrade --reuse-values" gives a release none of the values that are newer than it.
	renderPod(t, leastValues+",env=null,envFrom=null,affinity=null,podLabels=null,podAnnotations=null,resources=null,scc=null")
}

// Helm drops a null only where it has a value to remove, and the way back to observe mode always sets this one.
func TestChartTakesAwayDeadlinesThatWereNeverSet(t *testing.T) {
	t.Parallel()
	env := renderPod(t, leastValues+",mode=observe,config.enforce=null").Spec.Containers[0].Env
	given := env[slices.IndexFunc(env, func(v corev1.EnvVar) bool { return v.Name == "CRILENS_AGENT_CONFIG" })].Value
	if _, err := config.Parse("the chart", []byte(given)); err != nil {
		t.Errorf("%q: %v", given, err)
	}
}

func TestChartKeepsOffVirtualNodes(t *testing.T) {
	t.Parallel()
	const (
		rules    = "eks.amazonaws.com/compute-type NotIn [fargate], type NotIn [virtual-kubelet], node-role.kubernetes.io/virtual-node DoesNotExist []"
		pool     = `{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}`
		name     = `{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}`
		required = `{"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [%s]}}}`
	)
	for affinity, want := range map[string][]string{
		`{}`: {rules},
		`{"podAntiAffinity": {}, "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": ` + pool + `}]}}`: {rules},
		fmt.Sprintf(required, pool+","+name): {"pool Exists [], " + rules, rules + ", metadata.name In [a]"},
		fmt.Sprintf(required, "{}"):          {""},
	} {
		rendered := renderPod(t, leastValues, "--set-json", "affinity="+affinity).Spec.Affinity
		var got []string
		for _, term := range rendered.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
			var all []string
			for _, r := range slices.Concat(term.MatchExpressions, term.MatchFields) {
				all = append(all, fmt.Sprintf("%s %s %s", r.Key, r.Operator, r.Values))
			}
			got = append(got, strings.Join(all, ", "))
		}
		if !slices.Equal(got, want) || strings.Contains(affinity, "preferred") &&
			(rendered.PodAntiAffinity == nil || len(rendered.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution) != 1) {
			t.Errorf("%s: got %q, want %q and all else kept: %v", affinity, got, want, rendered)
		}
	}
}

func TestChartRequestsWhatWasMeasured(t *testing.T) {
	t.Parallel()
	for values, want := range map[string]string{
		"mode=proxy":                   "15m 96Mi",
		"mode=observe":                 "10m 64Mi",
		"resources.requests.cpu=1":     "1 96Mi",
		"resources.limits.memory=48Mi": "15m 32Mi",
	} {
		requests := renderPod(t, leastValues+","+values).Spec.Containers[0].Resources.Requests
		if got := fmt.Sprint(requests.Cpu(), requests.Memory()); got != want {
			t.Errorf("%s: got %s, want %s", values, got, want)
		}
	}
}

func TestChartSchemaHasTheProductsSteps(t *testing.T) {
	t.Parallel()
	var schema struct {
		Definitions map[string]struct{ PropertyNames struct{ Pattern string } }
	}
	if err := json.Unmarshal([]byte(readText(t, deployPath(t, "chart/values.schema.json"))), &schema); err != nil {
		t.Fatal(err)
	}
	for definition, text := range map[string]string{"budgets": "budgets: {%s: 1m}", "deadlines": "enforce: {deadlines: {%s: 1m}}"} {
		var steps []string
		for _, name := range append(step.Known(), "defaultCall") {
			if _, err := config.Parse("a test", fmt.Appendf(nil, text, name)); err == nil {
				steps = append(steps, string(name))
			}
		}
		// Letter case does not matter to the product either.
		if want := "(?i)^(" + strings.Join(steps, "|") + ")$"; schema.Definitions[definition].PropertyNames.Pattern != want {
			t.Errorf("the pattern of %s in values.schema.json must be\n%s", definition, want)
		}
	}
}

func TestManifestIsTheCharts(t *testing.T) {
	t.Parallel()
	lab.Tool(t, "helm")
	fresh := filepath.Join(t.TempDir(), "crilens.yaml")
	if out, err := exec.CommandContext(t.Context(), "make", "-C", lab.Checkout(t), "manifest", "MANIFEST="+fresh).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	if readText(t, fresh) != readText(t, deployPath(t, "observe/crilens.yaml")) {
		t.Error(`deploy/observe/crilens.yaml is not what the chart renders; run "make manifest"`)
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

func TestChartGrantsOneSCCToItsPodAlone(t *testing.T) {
	t.Parallel()
	out, err := renderChart(t, leastValues+",mode=observe,scc=privileged", "--namespace", "lens")
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	var (
		set     appsv1.DaemonSet
		account corev1.ServiceAccount
		role    rbacv1.Role
		binding rbacv1.RoleBinding
	)
	for kind, object := range map[string]any{"DaemonSet": &set, "ServiceAccount": &account, "Role": &role, "RoleBinding": &binding} {
		documents := strings.Split(out, "\n---\n")
		i := slices.IndexFunc(documents, func(d string) bool { return strings.Contains(d, "\nkind: "+kind+"\n") })
		if i < 0 || yaml.UnmarshalStrict([]byte(documents[i]), object) != nil {
			t.Fatalf("no valid %s in\n%s", kind, out)
		}
	}
	rules := []rbacv1.PolicyRule{{
		APIGroups: []string{"security.openshift.io"}, Resources: []string{"securitycontextconstraints"},
		ResourceNames: []string{"privileged"}, Verbs: []string{"use"},
	}}
	subjects := []rbacv1.Subject{{Kind: "ServiceAccount", Name: account.Name, Namespace: "lens"}}
	if pod := set.Spec.Template.Spec; pod.ServiceAccountName != account.Name || *pod.AutomountServiceAccountToken ||
		!reflect.DeepEqual(role.Rules, rules) || binding.RoleRef.Name != role.Name || !slices.Equal(binding.Subjects, subjects) {
		t.Errorf("want the use of one SCC for the pod's account, and no token:\n%s", out)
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

package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/crilens/crilens/integration/internal/lab"
)

// An everydayFault is a workload with one mistake. Its container, pod and spec are YAML that is laid over a healthy one's.
type everydayFault struct {
	target, container, pod, spec string
	// code is the cause, and names what the answer must say in a pipe. quotes is what it must say with --logs.
	code, names, quotes string
}

func claiming(name string) string {
	return "volumes: [{name: data, persistentVolumeClaim: {claimName: " + name + "}}]"
}

const mountsData = "volumeMounts: [{name: data, mountPath: /data}]"

var everydayFaults = []everydayFault{
	{target: "deploy/quota", pod: "priorityClassName: rationed", spec: "replicas: 3", code: "pod-not-created", names: "exceeded quota: one-pod"},
	{target: "sts/no-runtime", pod: "runtimeClassName: kata", code: "pod-not-created", names: `RuntimeClass "kata" not found`},
	{target: "ds/privileged", container: "securityContext: {privileged: true}", code: "pod-not-created", names: `violates PodSecurity "baseline`, quotes: "privileged=true"},
	{target: "job/no-priority", pod: "priorityClassName: absent", code: "pod-not-created", names: "no PriorityClass with name absent"},
	{target: "deploy/no-class", container: mountsData, pod: claiming("classless"), code: "claim-unbound", names: "StorageClass fast does not exist"},
	{target: "deploy/no-claim", container: mountsData, pod: claiming("absent"), code: "claim-unbound", names: "claim absent does not exist"},
	{target: "sts/no-provisioner", container: mountsData, pod: claiming("unserved"), code: "claim-unbound", names: "provisioner disks.example.com"},
	{target: "deploy/no-config", container: mountsData, pod: "volumes: [{name: data, configMap: {name: absent}}]", code: "volume-not-ready", names: `configmap "absent" not found`},
	{target: "ds/no-secret", container: mountsData, pod: "volumes: [{name: data, secret: {secretName: tls}}]", code: "volume-not-ready", names: `secret "tls" not found`},
	{target: "deploy/no-key", container: "env: [{name: A, valueFrom: {configMapKeyRef: {name: settings, key: colour}}}]", code: "container-config-error", names: "key colour"},
	{target: "deploy/no-image", container: "image: " + absentImage, code: "pull-failed", names: "absent:v1"},
	{target: "deploy/no-program", container: "command: [/bin/servre]", code: "crash-loop", names: "cannot be started", quotes: "/bin/servre"},
	{target: "sts/crashing", container: "command: [sh, -c, 'echo starting; echo dial db: connection refused; exit 3']", code: "crash-loop", names: "its log says: connection refused", quotes: "dial db"},
	{
		target: "deploy/wrong-port", code: "liveness-failed", names: "port 8081): connection refused; the container declares port 8080",
		container: "{command: [httpd, -f, -p, '8080'], ports: [{containerPort: 8080}], livenessProbe: {tcpSocket: {port: 8081}, periodSeconds: 2}}",
	},
	{target: "ds/unready", container: "{command: [httpd, -f, -p, '8080'], readinessProbe: {httpGet: {port: 8080, path: /x}, periodSeconds: 2}}", code: "not-ready", names: "statuscode: 404"},
	{target: "deploy/bad-hook", container: "lifecycle: {postStart: {exec: {command: ['false']}}}", code: "hook-failed", names: "postStart hook of container app"},
	{target: "deploy/selector", pod: "nodeSelector: {disk: ssd}", code: "unscheduled", names: "the pod needs disk=ssd"},
	{target: "job/sidecar", pod: "containers: [{name: work, image: " + lab.BusyboxImage + ", command: ['true']}, {name: mesh, image: " + lab.BusyboxImage + "}]", code: "sidecar-running", names: "runs on for container mesh"},
	{target: "job/failing", container: "command: [sh, -c, 'echo fatal: no such table; exit 7']", spec: "backoffLimit: 0", code: "container-failed", names: "exited with 7", quotes: "no such table"},
	{target: "job/late", spec: "activeDeadlineSeconds: 2", code: "container-failed", names: "longer than specified deadline"},
	{target: "cronjob/nightly", container: "command: [sh, -c, 'exit 4']", spec: "backoffLimit: 0", code: "container-failed", names: "exited with 4"},
	{target: "job/refused", container: "resources: {requests: {cpu: 4096}}", pod: "nodeName: lab", spec: "backoffLimit: 0", code: "evicted", names: "enough resource: cpu"},
	{
		target: "deploy/hungry", code: "crash-loop", names: "memory limit of 32Mi",
		container: "{command: [sh, -c, 'sleep 4; exec tail /dev/zero'], resources: {limits: {memory: 32Mi}}}",
	},
	{target: "job/suspended", spec: "suspend: true", names: "job/suspended is suspended"},
}

const everydayObjects = `
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: rationed}, value: 1}
---
{apiVersion: v1, kind: ResourceQuota, metadata: {name: one-pod}, spec: {hard: {pods: 1},
 scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [rationed]}]}}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: disks}, provisioner: disks.example.com}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: classless},
 spec: {storageClassName: fast, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: unserved},
 spec: {storageClassName: disks, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
`

func (c twoNodes) apply(manifest string) {
	c.t.Helper()
	c.WriteFile("/run/manifest.yaml", "---\n"+manifest)
	c.Kubectl("apply", "-f", "/run/manifest.yaml")
}

func (f everydayFault) manifest(c twoNodes) string {
	kind, name, _ := strings.Cut(f.target, "/")
	pod := c.Pod(name, lab.Grace(1)).Spec
	if pod.NodeName = ""; strings.HasSuffix(kind, "job") {
		pod.RestartPolicy = corev1.RestartPolicyNever
	}
	if err := errors.Join(yaml.Unmarshal([]byte(f.container), &pod.Containers[0]), yaml.Unmarshal([]byte(f.pod), &pod)); err != nil {
		c.t.Fatal(f.target, err)
	}
	template, _ := json.Marshal(pod)
	spec := fmt.Sprintf("template: {metadata: {labels: {app: %s}}, spec: %s}, %s", name, template, f.spec)
	switch kind {
	case "job":
		return fmt.Sprintf("{apiVersion: batch/v1, kind: Job, metadata: {name: %s}, spec: {%s}}", name, spec)
	case "cronjob":
		return fmt.Sprintf("{apiVersion: batch/v1, kind: CronJob, metadata: {name: %s}, spec: {schedule: '* * * * *', jobTemplate: {spec: {%s}}}}", name, spec)
	}
	kind = map[string]string{"deploy": "Deployment", "sts": "StatefulSet", "ds": "DaemonSet"}[kind]
	return fmt.Sprintf("{apiVersion: apps/v1, kind: %s, metadata: {name: %s}, spec: {selector: {matchLabels: {app: %[2]s}}, %s}}", kind, name, spec)
}

// waitSays waits until the plugin's answer has all the parts, and returns it.
func (c twoNodes) waitSays(kubeconfig string, args []string, parts ...string) (text string) {
	c.t.Helper()
	c.Eventually(fmt.Sprintf("%q says %q", args, parts), func() error {
		got := c.Try(c.command(kubeconfig, args...)...)
		if text = strings.Join(strings.Fields(got.Stdout), " "); slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) }) {
			return errors.New(text + got.Stderr)
		}
		fmt.Fprintf(c.t.Output(), "$ kubectl crilens %s\n%s\n", strings.Join(args, " "), got.Stdout)
		return nil
	})
	return text
}

func TestEverydayFaultsAreNamedAboveThePod(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Controllers: true})
	c := twoNodes{Node: n, t: t, tenant: n.NewUser("tenant"), admin: n.NewUser("operator")}
	n.InstallPlugin()
	n.Kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=tenant")
	n.Kubectl("create", "clusterrolebinding", "operator", "--clusterrole=cluster-admin", "--user=operator")
	n.Kubectl("label", "namespace", n.Namespace, "pod-security.kubernetes.io/enforce=baseline")
	c.apply(everydayObjects)
	var manifests []string
	for _, f := range everydayFaults {
		manifests = append(manifests, f.manifest(c))
	}
	c.apply(strings.Join(manifests, "\n---\n"))

	// Only the node sees a port, and only while the container runs. The first restart has no back-off.
	n.Eventually("the node names the open port", func() error {
		return check(strings.Contains(strings.Join(strings.Fields(n.Run("crilens", "status")), " "), "but port 8080 is open"), "it does not")
	})
	for _, f := range everydayFaults {
		t.Run(strings.ReplaceAll(f.target, "/", "-"), func(t *testing.T) {
			c := twoNodes{Node: n.For(t), t: t, tenant: c.tenant, admin: c.admin}
			if text := c.waitSays(c.tenant, []string{"explain", f.target}, f.code, f.names); strings.Contains(text, "Note ") || f.quotes != "" && strings.Contains(text, f.quotes) {
				t.Errorf("in a pipe, the answer has a note or a quote: %s", text)
			}
			c.waitSays(c.admin, []string{"explain", "--logs", f.target}, f.code, f.names, f.quotes)
		})
	}
	c.waitSays(c.tenant, []string{"status"}, "quota (Deployment) has 1 of 3 pods Ready", "evicted:", "late (Job) has failed (DeadlineExceeded)")
	n.Eventually("the faults that waiting will not mend are marked, and no others", func() error {
		lasting := map[string]bool{}
		for _, group := range pluginJSON[pluginStatus](c, c.tenant, "status").Causes {
			for _, owner := range group.Owners {
				lasting[owner.Name] = group.Lasting
			}
		}
		for name, want := range map[string]bool{
			"no-config": true, "no-key": true, "no-image": true, "no-program": true, "no-class": true, "privileged": true, "crashing": true,
			"quota": false, "selector": false, "unready": false, "no-provisioner": false,
		} {
			if lasting[name] != want {
				return fmt.Errorf("%s is wrong in %v", name, lasting)
			}
		}
		return nil
	})
	for _, pod := range pluginJSON[pluginStatus](c, c.tenant, "status").Pods {
		if slices.Contains([]string{"wrong-port", "sidecar", "failing", "refused", "bad-hook"}, pod.Owner.Name) {
			ref := n.Pod(pod.Pod.Name)
			n.WaitExplain(ref, "the plugin's cause", func(e lab.Explanation) bool { return e.Cause.Code == pod.Cause.Code })
		}
	}
	n.Kubectl("delete", "deploy,sts,ds,cronjob,job", "--all", "--wait=false")
	c.explainsADrain()
}

func (c twoNodes) explainsADrain() {
	c.Deploy(c.Pod("single"), 1)
	c.Deploy(c.Pod("pair", lab.Label("team", "db")), 1)
	c.Deploy(c.Pod("broken", lab.Label("team", "db"), lab.Image(absentImage)), 1)
	c.Kubectl("create", "pdb", "keep-one", "--selector=app=single", "--min-available=1")
	c.Kubectl("create", "pdb", "keep-db", "--selector=team=db", "--max-unavailable=1")
	slow := c.RunPod("slow", lab.Script("sleep 9999"), lab.Grace(3600))
	hooked := c.RunPod("hooked", lab.PreStop(lab.Exec("sleep", "9999")), lab.Grace(1800))
	c.RunPod("bare")
	c.Kubectl("rollout", "status", "deploy/single", "deploy/pair")
	c.Kubectl("cordon", c.Name)
	c.Delete(slow)
	c.Delete(hooked)
	c.waitSays(c.admin, []string{"explain", "node/" + c.Name}, "node/lab is cordoned", "eviction-blocked", "keep-one allows no eviction: it needs all of its pods",
		"keep-db allows no eviction: pod broken-", "absent:v1", "slow: the pod is stopping, with 59m", "hooked: the pod is stopping, with 29m",
		"bare: the pod has not been evicted yet", "kubectl drain needs --force")
	single := strings.TrimSpace(c.Kubectl("get", "pods", "-l", "app=single", "-o", "name"))
	c.waitSays(c.admin, []string{"explain", single}, "eviction-blocked")
	c.waitSays(c.tenant, []string{"explain", single}, "if its node is being drained, PodDisruptionBudget keep-one")
	c.ForceDelete(slow)
	c.ForceDelete(hooked)

	c.apply(everydayFault{target: "deploy/elsewhere"}.manifest(c))
	c.waitSays(c.tenant, []string{"explain", "deploy/elsewhere"}, "unscheduled", "uncordon")
}

func TestPodsWithOneFaultAreOneEntry(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Controllers: true, Config: "budgets: {PullImage: 3s, PullQueue: 3s}\n"})
	c := twoNodes{Node: n, t: t, tenant: n.NewUser("tenant"), admin: n.NewUser("operator")}
	n.InstallPlugin()
	n.Kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=tenant")
	n.Kubectl("create", "clusterrolebinding", "operator", "--clusterrole=cluster-admin", "--user=operator")
	c.apply(everydayFault{target: "deploy/ignored", pod: "schedulerName: deaf"}.manifest(c))
	stalled := n.StalledImage("first")
	n.Create(n.Pod("first", lab.Image(stalled.Ref)))
	n.WaitStalled(stalled)
	for i := range 4 {
		n.Create(n.Pod(fmt.Sprint("queued-", i), lab.Image(n.NewImage(fmt.Sprint("tag-", i)).Ref)))
		pod := n.Pod(fmt.Sprint("no-address-", i))
		n.FailCNI(pod, "no IP addresses available in range set")
		n.Create(pod)
	}
	for _, user := range []string{c.tenant, c.admin} {
		n.Eventually("each fault is one entry", func() error {
			sizes := map[string][]int{}
			for _, group := range pluginJSON[pluginStatus](c, user, "status").Causes {
				sizes[group.Code] = append(sizes[group.Code], len(group.Pods))
			}
			return check(slices.Equal(sizes["pull-queued"], []int{4}) && slices.Equal(sizes["retry-loop"], []int{4}), "the entries have these pods: %v", sizes)
		})
	}

	// Of two nodes, one is cordoned, and the other has got further through the scheduler's filters.
	c.apply("{apiVersion: v1, kind: Node, metadata: {name: spare}, spec: {unschedulable: true}}")
	c.apply(everydayFault{target: "deploy/picky", pod: "nodeSelector: {disk: ssd}"}.manifest(c))
	for _, user := range []string{c.tenant, c.admin} {
		c.waitSays(user, []string{"explain", "deploy/picky"}, "unscheduled", "the pod needs disk=ssd", "label a node to match")
	}

	// A scheduler that renews its lease and does nothing else is the same as the lease alone.
	c.WriteFile("/run/lease.yaml", "---\n{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: deaf, namespace: kube-system}, "+
		"spec: {holderIdentity: deaf-0, leaseDurationSeconds: 3600, renewTime: '"+time.Now().UTC().Format(metav1.RFC3339Micro)+"'}}")
	n.Kubectl("apply", "-n", "kube-system", "-f", "/run/lease.yaml")
	c.waitSays(c.admin, []string{"explain", "deploy/ignored"}, "unscheduled", "although it runs: instance deaf-0 renews its lease")
	c.waitSays(c.tenant, []string{"explain", "deploy/ignored"}, "the scheduler deaf has said nothing", "the right to list leases")
}

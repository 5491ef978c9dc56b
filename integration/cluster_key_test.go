package integration

import (
	"encoding/hex"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/scripted"
)

const collectorKey, expiredKey = `Zq7"current$Wm4`, "Xk2expiredPv9"

// keyedCollector takes spans only with collectorKey, and repeats any other key in its refusal.
type keyedCollector struct {
	scripted.Collector
	url string
}

func startKeyedCollector(t *testing.T, n *lab.Node) *keyedCollector {
	t.Helper()
	l, err := n.Machine.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	k := &keyedCollector{url: "http://" + l.Addr().String()}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if key := r.Header.Get("X-Team"); key != collectorKey {
			http.Error(w, "nobody has "+key, http.StatusUnauthorized)
			return
		}
		k.ServeHTTP(w, r)
	})}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { _ = server.Close() })
	return k
}

// values name the collector in env, and the Secret of storeKey in envFrom.
func (k *keyedCollector) values() string {
	return "env[0].name=OTEL_EXPORTER_OTLP_ENDPOINT,env[0].value=" + k.url + ",envFrom[0].secretRef.name=otlp"
}

func (k *keyedCollector) waitSpans(n *lab.Node, pod *corev1.Pod) {
	n.Eventually("the collector has a span of "+pod.Name, func() error {
		if !slices.ContainsFunc(k.Spans(), func(s *otlp.Span) bool { return hex.EncodeToString(s.TraceId) == lab.TraceID(pod) }) {
			return errors.New("it has none")
		}
		return nil
	})
}

func (c cluster) storeKey(key string) {
	c.t.Helper()
	c.Run("kubectl", "-n", "crilens", "delete", "secret", "otlp", "--ignore-not-found")
	c.Run("kubectl", "-n", "crilens", "create", "secret", "generic", "otlp", "--from-literal=OTEL_EXPORTER_OTLP_HEADERS=x-team="+key+"\n")
}

// givesTheServiceAKey has the proxy take a key that is refused, and then the right one, each by a reload.
func (c cluster) givesTheServiceAKey(collector *keyedCollector) {
	t, relay := c.t, c.PID(lab.Crilens)
	c.storeKey(expiredKey)
	agent := c.waitAgent(c.set("minReadySeconds=0," + collector.values()))
	c.Delete(c.RunPod("refused"))
	c.Eventually("doctor has the collector's refusal", func() error {
		if out := c.Try("crilens", "doctor").Stdout; !strings.Contains(out, "401") {
			return errors.New(out)
		}
		return nil
	})
	for _, command := range []string{
		"crilens doctor", "crilens report --file -", "journalctl --no-pager", "systemctl show crilens", "kubectl -n crilens logs " + agent.Name,
	} {
		if out := c.Try(strings.Fields(command)...); out.Stdout == "" || strings.Contains(out.Stdout+out.Stderr, expiredKey) {
			t.Errorf("%s prints nothing, or the key: %s", command, out.Stderr)
		}
	}
	if got := c.Run("sh", "-c", `grep -rl "$0" /etc/crilens /etc/systemd `+historyDir+` | xargs stat -c '%n %a %U'`, expiredKey); got != "/etc/crilens/otel.environ 600 root\n" {
		t.Errorf("the key is in: %s", got)
	}

	c.storeKey(collectorKey)
	c.Run("kubectl", "-n", "crilens", "rollout", "restart", "daemonset/crilens")
	c.waitAgent(agent)
	traced := c.RunPod("traced")
	collector.waitSpans(c.Node, traced)
	c.Delete(traced)
	if c.PID(lab.Crilens) != relay {
		t.Error("a new key replaced the relay")
	}
}

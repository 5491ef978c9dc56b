package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/go-logr/logr"

	"github.com/crilens/crilens/internal/output/starts"
	"github.com/crilens/crilens/internal/view"
)

// fleet is a cluster whose chart's pods each have some starts. The last node does not answer. An exec takes that long.
func fleet(t testing.TB, nodes, startsEach int, execTime time.Duration) (c *Client, mostAtOnce *atomic.Int32) {
	pods, list := corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}}, view.StartList{}
	for i := range nodes {
		pods.Items = append(pods.Items, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "crilens", Name: fmt.Sprint("n", i)}, Spec: corev1.PodSpec{NodeName: fmt.Sprint("n", i)}})
	}
	for i := range startsEach {
		list.Starts = append(list.Starts, view.Start{
			UID: fmt.Sprintf("0a1b2c3d-0000-4000-8000-%012d", i), Ready: time.Now().Unix(), Workload: fmt.Sprint("shop/Deployment/app-", i%100),
			Image: "registry.example.com/shop/app:v1", Node: "ip-10-0-14-201.example.com", Millis: [12]int64{0, 310, 1200, 0, int64(i), 40, 150, 0, 0, 2500, 900},
		})
	}
	answer, _ := json.Marshal(list)
	klog.SetLogger(logr.Discard()) // the server logs the end of each exec
	var atOnce atomic.Int32
	mostAtOnce = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case !strings.HasSuffix(r.URL.Path, "/exec"):
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(pods)
		case strings.Contains(r.URL.Path, fmt.Sprintf("/n%d/", nodes-1)):
			http.Error(w, "the kubelet is away", http.StatusBadGateway)
		default:
			channels := []wsstream.ChannelType{wsstream.IgnoreChannel, wsstream.WriteChannel, wsstream.WriteChannel, wsstream.WriteChannel}
			conn := wsstream.NewConn(map[string]wsstream.ChannelProtocolConfig{"v5.channel.k8s.io": {Binary: true, Channels: channels}})
			_, streams, err := conn.Open(w, r)
			if err != nil {
				t.Error(err)
				return
			}
			defer conn.Close()
			mostAtOnce.Store(max(atOnce.Add(1), mostAtOnce.Load()))
			time.Sleep(execTime)
			atOnce.Add(-1)
			_, _ = streams[1].Write(answer)
			_, _ = streams[3].Write([]byte(`{"status":"Success"}`))
		}
	}))
	t.Cleanup(server.Close)
	c, err := NewClient(&rest.Config{Host: server.URL}, "crilens")
	if err != nil {
		t.Fatal(err)
	}
	return c, mostAtOnce
}

func TestNodesAreAskedAFewAtATimeAndSilentOnesNamed(t *testing.T) {
	c, mostAtOnce := fleet(t, 50, 1, 20*time.Millisecond)
	got, err := c.Starts(t.Context(), Scope{}, starts.Query{By: "workload"})
	if err != nil || len(got.Groups) != 1 || got.Groups[0].Count != 49 || len(got.Notes) != 1 || !strings.Contains(got.Notes[0], "no answer from 1 node: n49") {
		t.Errorf("%+v, %v", got, err)
	}
	if most := mostAtOnce.Load(); most > maxExecs {
		t.Errorf("%d nodes were asked at once", most)
	}
}

// BenchmarkStarts sums up 100,000 starts on 300 nodes, and sets that against the same execs with their output unread.
// An exec into a real pod takes longer than the 50 ms that it takes here.
func BenchmarkStarts(b *testing.B) {
	c, _ := fleet(b, 301, 334, 50*time.Millisecond)
	var execs, whole time.Duration
	for b.Loop() {
		began := time.Now()
		_, _ = c.runInChart(b.Context(), "", execLimit, nil, func(string, []byte) (func(), error) { return func() {}, nil })
		execs, began = execs+time.Since(began), time.Now()
		if got, err := c.Starts(b.Context(), Scope{}, starts.Query{By: "workload"}); err != nil || len(got.Groups) != 100 {
			b.Fatal(got.Notes, err)
		}
		whole += time.Since(began)
	}
	b.ReportMetric(whole.Seconds()/execs.Seconds(), "x-execs")
}

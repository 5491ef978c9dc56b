package anonymize

import (
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// replace treats the lines of text as one report, of a node that has the pods.
func replace(text string, pods ...string) string {
	names := New()
	names.AddNode("worker7.acme.example")
	names.AddImage("tills/scales:3")
	for _, ref := range pods {
		space, own, _ := strings.Cut(ref, "/")
		names.AddPod(space, own)
		names.AddWorkloadOf(own)
	}
	lines := strings.Split(text, "\n")
	for _, line := range lines {
		names.Learn(line)
	}
	for i, line := range lines {
		lines[i] = names.Replace(line)
	}
	return strings.Join(lines, "\n")
}

func TestNamesAreReplacedWhereverTheyStand(t *testing.T) {
	const uid = "0b1c2d3e-aaaa-4bbb-8ccc-1234567890ab"
	for _, c := range []struct{ text, want string }{
		{"kubectl -n shop logs web-0 -c app --previous", "kubectl -n NAMESPACE-1 logs POD-1 -c app --previous"},
		{"shop/web-0 waits behind shop/web-01 and web-0.", "NAMESPACE-1/POD-1 waits behind NAMESPACE-1/POD-2 and POD-1."},
		{"/var/log/pods/shop_web-0_" + uid + "/app/0.log", "/var/log/pods/NAMESPACE-1_POD-1_" + uid + "/app/0.log"},
		{`volume data (claim data-web-0)`, `volume data (claim data-POD-1)`},
		{`key=shop%2Fweb-0\nweb-0 SHOP`, `key=NAMESPACE-1%2FPOD-1\nPOD-1 NAMESPACE-1`},
		{"container ledger in volume ledger-config", "container WORKLOAD-1 in volume WORKLOAD-1-config"},
		{"the CSI driver is pod disks/ledger-6d4f9b7c8-x7k2p (process 812)", "the CSI driver is pod NAMESPACE-1/POD-1 (process 812)"},
		{"spec.nodeName=worker7.acme.example\nreached as node worker7.acme.example", "spec.nodeName=NODE-1\nreached as node NODE-1"},
		{"no blob of tills/scales:3 in tills/scales", "no blob of IMAGE-1:TAG-1 in IMAGE-1"},
		{"the error ends in ledger-6d4…", "the error ends in …"},

		// Nothing on the node has these names.
		{"held by pod payroll/books-0; payroll has no more", "held by pod NAMESPACE-1/POD-1; NAMESPACE-1 has no more"},
		{`pods \"books\" is forbidden: User "system:node:other" cannot get it in the namespace "hr"`,
			`pods \"POD-1\" is forbidden: User "system:node:NODE-1" cannot get it in the namespace "NAMESPACE-1"`},
		{"K8S_POD_NAMESPACE=hr;K8S_POD_NAME=books;X=1", "K8S_POD_NAMESPACE=NAMESPACE-1;K8S_POD_NAME=POD-1;X=1"},
		{`failed to reserve sandbox name "books_hr_` + uid + `_0"`, `failed to reserve sandbox name "POD-1_NAMESPACE-1_` + uid + `_0"`},
		{"attached to node worker8 for pod books-1", "attached to node NODE-1 for pod POD-1"},

		{"image reg.acme.lab:5000/team/cart:v2.1 could not be pulled\n" +
			`Head "https://reg.acme.lab:5000/v2/team/cart/manifests/v2.1": dial tcp: lookup reg.acme.lab on 10.0.0.2:53: no such host` + "\n" +
			"curl -sSv https://reg.acme.lab:5000/v2/",
			"image HOST-1:5000/IMAGE-1:TAG-1 could not be pulled\n" +
				`Head "https://HOST-1:5000/v2/IMAGE-1/manifests/TAG-1": dial tcp: lookup HOST-1 on IP-1:53: no such host` + "\n" +
				"curl -sSv https://HOST-1:5000/v2/"},
		{`image nginx is queued` + "\n" + `failed to resolve reference "docker.io/library/nginx:latest": not found`,
			`image IMAGE-1 is queued` + "\n" + `failed to resolve reference "docker.io/IMAGE-1:latest": not found`},
		{"shop/web-0 has been pulling acme/cart@sha256:00ff for 3s", "NAMESPACE-1/POD-1 has been pulling IMAGE-1@TAG-1 for 3s"},
		{"the sandbox image comes from 10.1.1.1:5000/pause:3.9", "the sandbox image comes from IP-1:5000/IMAGE-1:TAG-1"},

		{"10.0.0.5:4100->10.0.0.50:443 in 10.0.0.0/24, 10.0.0.5-10.0.0.50.", "IP-1:4100->IP-2:443 in IP-3/24, IP-1-IP-2."},
		{"[fd00::1]:443 is fd00:0:0:0:0:0:0:1: ::ffff:10.0.0.5 is 10.0.0.5", "[IP-1]:443 is IP-1: IP-2 is IP-2"},
		{"addr:fd00::1 and IPv6:fd00::2 in fd00::/64", "addr:IP-1 and IPv6:IP-2 in IP-3/64"},
		{"link 02:42:ac:11:00:02 is down", "link MAC-1 is down"},
		{"its server is filer\nmount filer:/export", "its server is HOST-1\nmount HOST-1:/export"},
		{"CSI driver disk.acme.com at /var/lib/kubelet/plugins/disk.acme.com/csi.sock", "CSI driver HOST-1 at /var/lib/kubelet/plugins/HOST-1/csi.sock"},
		{"/var/lib/kubelet/plugins_registry/disk.acme.com-reg.sock", "/var/lib/kubelet/plugins_registry/HOST-1-reg.sock"},
		{"certificate is valid for alpha, beta, not gamma", "certificate is valid for HOST-1, not HOST-2"},
	} {
		if got := replace(c.text, "shop/web-0", "shop/web-01", "disks/ledger-6d4f9b7c8-x7k2p"); got != c.want {
			t.Errorf("%s\n got: %s\nwant: %s", c.text, got, c.want)
		}
	}
}

func TestOrdinaryTextStaysAsItIs(t *testing.T) {
	for _, text := range []string{
		`failed to setup network for sandbox "0123456789ab": plugin type="bridge" failed (add): the pod network is not ready`,
		"the image service does not answer; restart the pod sandbox by default",
		"process 1, version v1.2.3, answers on /run/crilens/proxy.sock; started 15:04:05Z",
		"/var/lib/kubelet/pods/0b1c2d3e-aaaa-4bbb-8ccc-1234567890ab/volumes/kubernetes.io~csi/data/mount",
		"/run/containerd/io.containerd.runtime.v2.task/k8s.io/0123456789ab; it works for pod 0b1c2d3e-aaaa-4bbb-8ccc-1234567890ab",
		"CSI driver ebs.csi.aws.com, device plugin nvidia.com/gpu, net.ipv4.ip_forward, container_linux.go:380: std::bad_alloc",
		"goroutine 7 of kubelet (9) is in volumemanager.(*volumeManager).WaitForAttachAndMount [select]",
		"  at volumemanager.run",
		"kernel stack: hrtimer_nanosleep < webs_wait < do_wait",
		"kernel: 5.15.153.1-microsoft-standard",
		"listening on 127.0.0.1:80, [::1]:80, 0.0.0.0 and http://localhost:80/; unix:///run/x.sock",
		"cobwebs and websites",
	} {
		got := replace(text, "default/network", "crilens/sandbox", "volumemanager/webs", "1/a", "kubelet/process", "run/data")
		if got != text {
			t.Errorf("\n got: %s\nwant: %s", got, text)
		}
	}
}

func TestOrdinaryWordIsReplacedWhereItIsAName(t *testing.T) {
	const text = `default/network: no network for "network" by default; kubectl -n default get pod network; ` +
		"behind the pull for pod network; journalctl | grep -F -e network; /var/log/pods/default_network_1\n" +
		"kubectl -n slow logs slow"
	const want = `NAMESPACE-1/POD-1: no network for "POD-1" by default; kubectl -n NAMESPACE-1 get pod POD-1; ` +
		"behind the pull for pod POD-1; journalctl | grep -F -e POD-1; /var/log/pods/NAMESPACE-1_POD-1_1\n" +
		"kubectl -n NAMESPACE-2 logs POD-2"
	if got := replace(text, "default/network", "slow/slow"); got != want {
		t.Errorf("\n got: %s\nwant: %s", got, want)
	}
}

func TestNameInAPublicDomainIsReplaced(t *testing.T) {
	if got := replace("zq7x.k8s.io/app:v1", "shop/zq7x"); got != "POD-1.k8s.io/IMAGE-1:TAG-1" {
		t.Error(got)
	}
}

func TestNoKnownNameSurvivesAnySurroundings(t *testing.T) {
	const marker = "zq7x"
	word := rapid.StringMatching(marker + `[a-z0-9]{0,3}(-[a-z0-9]{1,5}){0,2}`)
	rapid.Check(t, func(t *rapid.T) {
		space, own := word.Draw(t, "namespace"), word.Draw(t, "pod")
		pieces := rapid.SliceOf(rapid.SampledFrom([]string{
			space, own, strings.ToUpper(own), "pod", "image", "node", "kubectl -n", "https://", "10.0.0.1", "k8s.io", "com", "v2", "é", "latest",
		})).Draw(t, "pieces")
		text := ""
		for _, piece := range pieces {
			text += piece + rapid.SampledFrom([]string{" ", "/", "_", `"`, `\"`, ":", "=", ".", "-", "@", "\n"}).Draw(t, "glue")
		}
		if got := replace(text, space+"/"+own); strings.Contains(strings.ToLower(got), marker) {
			t.Fatalf("%q became %q", text, got)
		}
	})
}

package redact

import (
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/text/safetext"
)

func check(t *testing.T, redact func(string) string, cases map[string]string) {
	t.Helper()
	for text, want := range cases {
		if want == "" {
			want = text
		}
		if got := redact(text); got != want {
			t.Errorf("%.200s\n got: %.200s\nwant: %s", text, got, want)
		}
	}
}

func TestErrorHidesCredentials(t *testing.T) {
	check(t, func(s string) string { return Error(s) }, map[string]string{
		`etcd https://admin:pw@127.0.0.1:2379/v3?token=T: pool exhausted`:           `etcd https://***@127.0.0.1:2379/v3?***: pool exhausted`,
		`Get "https://cdn/b?a=\"x\"&sig=T": dial tcp 10.0.0.1:443: i/o timeout`:     `Get "https://cdn/b?***": dial tcp 10.0.0.1:443: i/o timeout`,
		`GET https://cdn/b?a=": T1 T2: 429 Too Many Requests`:                       `GET https://cdn/b?***": …: 429 Too Many Requests`,
		`proxy http://me:p/w@d@proxy:3128 refused`:                                  `proxy http://***@proxy:3128 refused`,
		`proxy http://me:p w@proxy:3128 refused`:                                    `proxy http://***@proxy:3128 refused`,
		`proxy http://me:p?w@proxy:3128 refused`:                                    `proxy http://*** refused`,
		`pull robot:pw@reg.example.com/shop:1 failed`:                               `pull ***@reg.example.com/shop:1 failed`,
		`sent Bearer T and {"password":"T"}: denied`:                                `sent Bearer *** and <name>: denied`,
		`pull "reg:5000/shop:1@sha256:abc": Head "https://reg:5000/v2/": not found`: "",
		`pull "shop:1@sha256:abc": failed to fetch anonymous token: 403 Forbidden`:  "",
		`dial unix:///run/a.sock: refused`:                                          "",
	})
}

func TestErrorHidesWholeWordsAndSparesTheRuntimesOwn(t *testing.T) {
	secrets := []string{"serve", "space", "available", "first1\nsecond2 <third3>", "a!b@c", "fourthéfifth"}
	check(t, func(s string) string { return Error(s, secrets...) }, map[string]string{
		`name "x" is reserved by the server: no space left on device`: "",
		`no IP addresses available in range set`:                      "",
		`cannot serve, nor xservex`:                                   `cannot ***, nor ***`,
		`line 2: second2%20%3Cthird3`:                                 `line 2: ***%20%***`,
		`bad fourth\u00e9fifth`:                                       `bad ***`,
		`bad "a!b@c"`:                                                 `bad "***"`,
		strings.Repeat("first1", 1365) + "first1":                     withheld,
	})
}

func TestOutlineKeepsTheReason(t *testing.T) {
	const runc = "failed to create containerd task: failed to create shim task: OCI runtime create failed: runc create failed: " +
		"unable to start container process: error during container init: "
	check(t, func(s string) string { return Outline(s) }, map[string]string{
		runc + `exec: "/bin/app --name \"web\" T": stat /bin/app --name "web" T: no such file or directory`: runc + "exec: ***: no such file or directory",
		runc + `exec: "` + strings.Repeat("T ", 9000) + `": executable file not found in $PATH`:             runc + "exec: ***: executable file not found in $PATH",
		runc + `exec: "open the file": permission denied`:                                                   runc + "exec: ***: permission denied",
		runc + `error mounting "/a" to rootfs at "/b": not a directory`:                                     runc + "error mounting ***: not a directory",
		"executable file `T` not found in $PATH: No such file or directory":                                 "executable file ***: not found in $PATH: no such file or directory",
		"failed to create shim task: ttrpc: closed":                                                         "",
		"context deadline exceeded":                                                                         "",
	})
}

func TestForPodNamesNothingOfTheNode(t *testing.T) {
	check(t, ForPod, map[string]string{
		`open /var/lib/x: permission denied`:                        `open <path>: permission denied`,
		`address 10.0.0.5 is held by payroll/ledger-0`:              `address 10.0.0.5 is held by …`,
		`in use by pod gateway in namespace storage`:                `in use by pod … in namespace …`,
		`in use by "gateway"`:                                       `in use by <name>`,
		`lock held by process 977, agent[12] and 404`:               `lock held by process <number>, … and <number>`,
		`Get "https://10.96.0.1/api/v1/namespaces/a/pods/b": EOF`:   `Get <url>: EOF`,
		`sandbox "` + strings.Repeat("ab", 32) + `": exit status 4`: `sandbox "abababababab": exit status 4`,
		`plugin type="bridge" failed (add): failed to allocate for range 0: no IP addresses available in range set: 10.1.0.1-10.1.0.6`: "",
		`unexpected status: 429 Too Many Requests`:                              "",
		`failed to write sysctl net.ipv4.ip_local_port_range: invalid argument`: "",
	})
}

func TestImage(t *testing.T) {
	check(t, Image, map[string]string{
		"nginx": "", "Nginx:V1": "", "reg.example.com:5000/a/b:1@sha256:" + strings.Repeat("ab", 32): "", "[::1]:5000/a": "",
		"robot:pw@reg.example.com/shop:1": "<invalid name>", "https://reg/shop?token=T": "<invalid name>", "shop\n": "<invalid name>",
	})
}

func TestURL(t *testing.T) {
	check(t, URL, map[string]string{
		"jaeger:4317": "", "https://tempo/otlp": "", "[::1]:9": "",
		"tempo:4318?api_key=K": "tempo:4318?***", "https://me:pw@tempo/a#K": "https://***@tempo/a#***", "https://me:K": "https://***",
	})
}

func FuzzAnyTextComesOutHarmless(f *testing.F) {
	f.Add("://:@ a:b@ ?x= \xff\x1b https://a: b@", "\xff\xffabc")
	f.Add(`http://. @ "://"`, `"://"`)
	f.Fuzz(func(t *testing.T, text, secret string) {
		for _, got := range []string{Error(text, secret), Outline(text, secret), ForPod(text), Image(text)} {
			if got != safetext.Message(got) {
				t.Errorf("got %q", got)
			}
		}
	})
}

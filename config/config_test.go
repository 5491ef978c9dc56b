package config

import (
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/crilens/crilens/internal/text/safetext"
)

const example = `runtimeEndpoint: unix:///run/containerd/containerd.sock
tracing: {endpoint: "jaeger:4317"}
events: {node: false}
budgets: {defaultCall: 5s, PullImage: 5m, InitContainer: never}
enforce:
  reportOnly: true
  deadlines: {PostStartHook: 5m}
  pullStall: 3m
  cancelOnDelete: true
overrides:
  - match: {namespaces: ["ci-*", build], runtimeHandler: kata, labels: {tier: batch}}
    budgets: {RunPodSandbox: 1m}
    enforce: {reportOnly: false, deadlines: {RunPodSandbox: 3m}}
  - match: {namespaces: ci-7}
    budgets: {InitContainer: 1h0m0.5s}
    enforce: {pullStall: never, deadlines: {PostStartHook: never}}
`

func mustParse(t *testing.T, text string) *Config {
	t.Helper()
	c, err := Parse("c.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func sameSettings(a, b Config) bool {
	a.blanks, b.blanks = nil, nil
	return reflect.DeepEqual(a, b)
}

func limitText(d time.Duration, ok bool) string {
	if !ok {
		return "never"
	}
	return d.String()
}

func TestDefaults(t *testing.T) {
	p := Default().For(Pod{Namespace: "shop"})
	for name, want := range map[string]string{
		"RunPodSandbox": "30s", "PullImage": "2m0s", "CreateContainer": "10s", "StopContainer": "10s", "ExecSync": "10s",
		"PostStartHook": "1m0s", "PreStopHook": "0s", "VolumeSetup": "2m0s", "VolumeTeardown": "2m0s", "PullQueue": "2m0s",
		"InitContainer": "10m0s", "KubeletWait": "1m0s", "GetContainerEvents": "never", "NotInventedYet": "10s",
	} {
		if got := limitText(p.Budget(name)); got != want {
			t.Errorf("budget of %s = %s, want %s", name, got, want)
		}
		if _, cut := p.Deadline(name); cut {
			t.Errorf("%s has a deadline by default", name)
		}
	}
	if p.PullStall != 0 || p.CancelOnDelete || p.ReportOnly {
		t.Errorf("something is enforced by default: %+v", p)
	}
}

func TestFirstMatchWinsAndInherits(t *testing.T) {
	c := mustParse(t, example)
	batch := map[string]string{"tier": "batch", "app": "x"}
	const (
		general = "30s never 5m0s never 5s 3m0s report"
		first   = "1m0s 3m0s 5m0s never 5s 3m0s cut"
		second  = "30s never never 1h0m0.5s 5s 0s report"
	)
	for _, tc := range []struct {
		pod  Pod
		want string
	}{
		{Pod{}, general},
		{Pod{"ci-7", "kata", batch}, first},
		{Pod{"build", "kata", batch}, first},
		{Pod{"ci-7", "", batch}, second},
		{Pod{"ci-8", "kata", nil}, general},
		{Pod{"ci-8", "kata", map[string]string{"tier": "web"}}, general},
		{Pod{"build-2", "kata", batch}, general},
	} {
		p := c.For(tc.pod)
		got := strings.Join([]string{
			limitText(p.Budget("RunPodSandbox")), limitText(p.Deadline("RunPodSandbox")), limitText(p.Deadline("PostStartHook")),
			limitText(p.Budget("InitContainer")), limitText(p.Budget("Status")), p.PullStall.String(),
			map[bool]string{true: "report", false: "cut"}[p.ReportOnly],
		}, " ")
		if got != tc.want || !p.CancelOnDelete {
			t.Errorf("%+v: got %s, cancelOnDelete %t; want %s", tc.pod, got, p.CancelOnDelete, tc.want)
		}
	}
}

func TestCallWithoutPodMatchesNoOverride(t *testing.T) {
	c := mustParse(t, `overrides: [{match: {namespaces: "*"}, budgets: {defaultCall: never}}]`)
	if got := limitText(c.For(Pod{}).Budget("Status")); got != "10s" {
		t.Errorf("budget = %s, want 10s", got)
	}
}

func TestSpellingsThatMeanTheSame(t *testing.T) {
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(example)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	want := mustParse(t, example)
	for name, text := range map[string]string{
		"BOM":            "\ufeff" + example,
		"CRLF":           strings.ReplaceAll(example, "\n", "\r\n"),
		"UTF-16":         string(wide),
		"lower case":     strings.ToLower(example),
		"markers":        "---\n" + example + "---\n# nothing\n",
		"plain path":     strings.Replace(example, "unix://", "", 1),
		"short scheme":   strings.Replace(example, "unix:///run/", "unix:/run//", 1),
		"spaced unit":    strings.Replace(example, "PullImage: 5m", "PullImage: 4 m 60 s", 1),
		"yes and off":    strings.NewReplacer("true", "yes", "false", "Off").Replace(example),
		"alias":          strings.NewReplacer("PullImage: 5m", "PullImage: &long 5m", "Hook: 5m", "Hook: *long").Replace(example),
		"keys left bare": example + "listen:\nadminSocket: \"\"\n",
	} {
		if got, err := Parse("c.yaml", []byte(text)); err != nil || !sameSettings(*got, *want) {
			t.Errorf("%s: error %v, or another configuration", name, err)
		}
	}
	if want.RuntimeEndpoint != "/run/containerd/containerd.sock" || want.Tracing.Endpoint != "jaeger:4317" ||
		want.Events != (Events{Pod: true, NodeCondition: true, PodCondition: true}) {
		t.Errorf("misread: %+v", want)
	}
	for _, empty := range []string{"", "\n", "# nothing\n", "---\n", "{}", "\ufeff", "budgets:\nenforce: {}\noverrides: []\n"} {
		if !reflect.DeepEqual(mustParse(t, empty), Default()) {
			t.Errorf("%q is not the default", empty)
		}
	}
}

var mistakes = map[string]string{
	"\nbudget: {}":                                    `c.yaml:2: unknown key "budget"; did you mean budgets?`,
	"runtime-endpoint: /x":                            `did you mean runtimeEndpoint?`,
	"events: {colour: true}":                          `events: unknown key "colour"; the keys here are node, nodeCondition, pod`,
	"budgets:\n  RunPodSanbox: 1s":                    `c.yaml:2: budgets: unknown step "RunPodSanbox"; did you mean RunPodSandbox?`,
	"budgets: {postStart: 1s}":                        `did you mean PostStartHook?`,
	"budgets: {zzz: 1s}":                              `unknown step "zzz"; a step is a CRI method`,
	"budgets: {PullImage: 30}":                        `c.yaml:1: budgets.PullImage: "30" has no unit`,
	"budgets: {PullImage: -1s}":                       `"-1s" is negative`,
	"budgets: {PullImage: 0}":                         `"0" is no time at all`,
	"budgets: {PullImage: 1 30s}":                     `"1 30s" is not a duration`,
	"budgets: {PullImage: 2d}":                        `"2d" is not a duration`,
	"budgets: {PullImage: [1s]}":                      `expected a single value`,
	"budgets: {GetContainerEvents: 1s}":               `it has no budget`,
	"budgets: 5s":                                     `budgets: expected "key: value" pairs, found "5s"`,
	"budgets:\n Status: 1s\n status: 2s":              `c.yaml:3: budgets: Status is already set on line 2`,
	"budgets:\n\tStatus: 1s":                          `line 2 is indented with a tab`,
	"```yaml\nlisten: /a\n```":                        `line 1 is a Markdown fence`,
	"listen:\u00a0/a\nnodeName: n":                    `line 1 has a no-break space`,
	"enforce: {deadlines: {Status: 1s}}":              `enforce.deadlines.Status: cannot have a deadline: cutting it makes the node NotReady`,
	"enforce: {deadlines: {PullQueue: 1s}}":           `it is not a call`,
	"enforce: {deadlines: {PreStopHook: 1s}}":         `grace period`,
	"enforce: {deadlines: {defaultCall: 1s}}":         `cannot have a deadline`,
	"enforce: {reportOnly: maybe}":                    `"maybe" is neither true nor false`,
	"listen: tcp://localhost:1":                       `is not a Unix socket`,
	"listen: unix://run/x.sock":                       `is not a Unix socket`,
	"listen: /run/crilens/cri.sock":                   `is reserved`,
	"runtimeEndpoint: /run/crilens/cri.sock":          `is reserved`,
	"runtimeEndpoint: /run/crilens/proxy.sock":        `listen and runtimeEndpoint are both`,
	"listen: /" + strings.Repeat("x", 107):            `longer than the 107 bytes`,
	"kubeconfig: kubelet.conf":                        `is not an absolute path`,
	"metricsAddress: 9464":                            `is not HOST:PORT`,
	"tracing: {endpoint: 'ftp://x'}":                  `is not HOST:PORT or an http`,
	"tracing: {endpoint: 'http://a:hunter2@x'}":       `must not hold credentials`,
	"tracing: {protocol: udp}":                        `none of grpc,`,
	`nodeName: "a\e[2Jb"`:                             `"a?[2Jb" has characters that cannot be printed`,
	"overrides: [{budgets: {Status: 1s}}]":            `overrides[0]: an override needs a match`,
	"overrides: [{match: {namespaces: ['a[']}}]":      `overrides[0].match.namespaces[0]: "a[" is not the name of one namespace`,
	"overrides: [{match: {namespaces: 'a, b'}}]":      `is not the name of one namespace`,
	"overrides: [{match: {namespaces: []}}]":          `the list is empty`,
	"overrides: {match: {}}":                          `expected a list`,
	"events: &a {<<: *a}":                             `merge keys are not supported`,
	"listen: /a\n---\nlisten: /b":                     `line 3: a second YAML document`,
	"overrides: [" + strings.Repeat("{},", 257) + "]": `more than 256 entries`,
}

func TestMistakesAreNamed(t *testing.T) {
	for text, want := range mistakes {
		_, err := Parse("c.yaml", []byte(text))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: error = %v, want %s", text, err, want)
		}
	}
}

func TestEveryMistakeIsReportedAtOnce(t *testing.T) {
	_, err := Parse("c.yaml", []byte("lisen: /a\nbudgets: {Status: 1}\n"))
	if err == nil || !strings.Contains(err.Error(), "c.yaml:1:") || !strings.Contains(err.Error(), "c.yaml:2:") {
		t.Errorf("error = %v, want one for each line", err)
	}
}

func TestOversizeFile(t *testing.T) {
	mustParse(t, strings.Repeat("#", maxFileSize))
	names := strings.Repeat(strings.Repeat("n", 60)+",", maxItems)
	for name, text := range map[string]string{
		"as written":      strings.Repeat("#", maxFileSize+1),
		"through aliases": "overrides: [&o {match: {namespaces: [" + names + "]}}" + strings.Repeat(",*o", maxItems-1) + "]",
	} {
		if _, err := Parse("c.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), "limit of 1 MiB") {
			t.Errorf("%s: error = %v", name, err)
		}
	}
}

// FuzzParse checks that an error is harmless text, and that whatever is accepted survives being written out.
func FuzzParse(f *testing.F) {
	f.Add(example)
	f.Add("")
	f.Add(`overrides: [{match: {labels: {"<<": "a\"b\\", "null": ~, é: ""}}, enforce: {}}]`)
	for text := range mistakes {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c, err := Parse("c.yaml", []byte(text))
		if err != nil {
			for line := range strings.SplitSeq(err.Error(), "\n") {
				if safetext.Line(line, 2048) != line {
					t.Fatalf("unsafe error %q", line)
				}
			}
			return
		}
		if again, err := Parse("marshalled", c.Marshal()); err != nil || !sameSettings(*again, *c) {
			t.Fatalf("error %v, or another configuration, from:\n%s", err, c.Marshal())
		}
	})
}

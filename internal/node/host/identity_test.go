package host

import (
	"slices"
	"strings"
	"testing"
)

var someID = strings.Repeat("0a", 32)

func TestOCICommandLines(t *testing.T) {
	for line, want := range map[string]string{
		"runc --root /run/runc --log-format json create --bundle /b/ID --pid-file /b/p ID": "create",
		"/bin/sh /opt/wrapper --root /run/runc kill --all ID 9":                            "kill",
		"crun --root=/run/crun start ID":                                                   "start",
		"runc exec --process /tmp/p --detach ID":                                           "exec",
		"crun exec --process /tmp/p ID":                                                    "", // lasts as long as the session
		"runsc wait ID":                                                                    "",
		"systemctl start kubelet":                                                          "",
	} {
		verb, id := parseOCI(strings.Fields(strings.ReplaceAll(line, "ID", someID)))
		if verb != want || (id == someID) != (want != "") {
			t.Errorf("%s: got %q, %q", line, verb, id)
		}
	}
}

func TestMountHelperBelongsToThePodOfItsTarget(t *testing.T) {
	line := "mount -t nfs server:/pods/victim/volumes /var/lib/kubelet/pods/own/volumes/kubernetes.io~nfs/data"
	if pod := parseVolumePod(strings.Fields(line)); pod != "own" {
		t.Errorf("got %q", pod)
	}
}

func TestNamesShowNoArguments(t *testing.T) {
	for _, c := range [][2]string{
		{containedName("npm run s3cret", "/usr/bin/node"), "node"},
		{containedName("sleep", "/bin/busybox"), "sleep"},
		{containedName("worker s3cret", ""), "worker"},
		{containedName("x", "/bin/\x1b[2J"), "?[2J"},
		{trustedName("iptables-restor", "/sbin/xtables-legacy-multi", []string{"/sbin/iptables-restore", "-w"}), "iptables-restore"},
		{trustedName("a-long-script-n", "/bin/dash", []string{"/bin/sh", "/opt/a-long-script-name", "s3cret"}), "a-long-script-name"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

// Whatever a process's arguments and environment hold, only known verbs and things shaped like IDs are kept.
func FuzzArgsAndEnvironment(f *testing.F) {
	f.Add("CNI_COMMAND=ADD\x00CNI_ARGS=IgnoreUnknown=1;K8S_POD_UID=1-2;K8S_POD_NAME=x")
	f.Add("CNI_COMMAND=s3cret\x00CNI_ARGS=K8S_POD_UID=s3cret!")
	f.Add("runc\x00exec\x00-d\x00" + someID)
	f.Add("umount\x00/var/lib/kubelet/pods/1-2/volumes/nfs/data")
	f.Fuzz(func(t *testing.T, text string) {
		list := strings.Split(text, "\x00")
		if verb, pod := parseCNI(list); verb+pod != "" && (!slices.Contains(cniVerbs, verb) || !podUID().MatchString(pod)) {
			t.Errorf("kept %q and %q", verb, pod)
		}
		if verb, id := parseOCI(list); verb+id != "" && (!slices.Contains(ociVerbs, verb) || !containerID().MatchString(id)) {
			t.Errorf("kept %q and %q", verb, id)
		}
		if pod := parseVolumePod(list); pod != "" && !podUID().MatchString(pod) {
			t.Errorf("kept %q", pod)
		}
	})
}

package errtable

import (
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/text/redact"
)

var id = `"` + strings.Repeat("a1", 32) + `"`

func TestMatch(t *testing.T) {
	const (
		pull    = `failed to pull and unpack image "r.io/a:1": failed to resolve reference "r.io/a:1": `
		request = pull + `failed to do request: Head "https://r.io:5000/v2/a/manifests/1?ns=r.io": `
		crio    = `unable to pull image or OCI artifact: pull image err: initializing source docker://r.io/a:1: `
		oci     = `failed to create containerd task: failed to create shim task: OCI runtime create failed: `
		runc    = oci + `runc create failed: unable to start container process: error during container init: `
	)
	add := `failed to setup network for sandbox ` + id + `: plugin type="bridge" name="n" failed (add): `
	del := `failed to destroy network for sandbox ` + id + `: plugin type="calico" failed (delete): `
	spec := `failed to generate container ` + id + ` spec: `
	unused := map[string]bool{}
	for _, row := range table {
		if unused[row.Name] = true; (row.Command == "") == (row.Field == "") {
			t.Errorf("%s must have either a command or a field", row.Name)
		}
	}
	for _, c := range [][2]string{
		{"image-name", `Failed to apply default image tag "A b": couldn't parse image name`},
		{"image-never", `Container image "a:1" is not present with pull policy of Never`},
		{"image-absent", `[rpc error: code = NotFound desc = ` + pull + `r.io/a:1: not found, ` + pull + `failed to authorize: failed to fetch anonymous token: unexpected status: 401 Unauthorized]`},
		{"image-absent", `Back-off pulling image "a:1": ErrImagePull: [` + pull + `pull access denied, repository does not exist, rpc error: code = NotFound desc = ` + pull + `r.io/a:1: not found]`},
		{"registry-login", `[` + pull + `pull access denied, ` + pull + `no basic auth credentials]`},
		{"registry-unreachable", pull + `failed to do request: Head "https://[fd00::1]:5000/v2/a/manifests/1": dial tcp [fd00::1]:5000: connect: connection refused`},
		{"sandbox-image", `failed to pull image "r.io/a:1": ` + pull + `r.io/a:1: not found`},
		{"cni-addresses", add + `failed to delegate add: failed to allocate for range 0: no IP addresses available in range set: 10.0.0.1-10.0.0.254`},
		{"cni-addresses", add + `add cmd: failed to assign an IP address to container`},
		{"cni-addresses", add + `unable to allocate IP via local cilium agent: [POST /ipam][502] postIpamFailure  range is full`},
		{"program-denied", oci + "the path `/app` exists but it is not executable: Operation not permitted"},
		{"selinux-conflict", `conflicting SELinux labels of volume data: "system_u:object_r:container_file_t:s0:c1,c2" and "system_u:object_r:container_file_t:s0:c3,c4"`},
		{"pod-certificate", `MountVolume.SetUp failed for volume "identity" : credential bundle is not issued yet`},
		{"object-absent", `MountVolume.SetUp failed for volume "data" : configmap "settings" not found`},
		{"image-platform", `failed to pull and unpack image "a:1": no match for platform in manifest: not found`},
		{"image-absent", `Back-off pulling image "a:1": ErrImagePull: rpc error: code = NotFound desc = ` + pull + `r.io/a:1: not found`},
		{"registry-login", pull + `pull access denied, repository does not exist or may require authorization: server message: insufficient_scope`},
		{"registry-login", pull + `failed to authorize: failed to fetch anonymous token: unexpected status: 401 Unauthorized`},
		{"registry-login", pull + `failed to authorize: failed to fetch oauth token: unexpected status from GET request to https://r.io/token?scope=a: 403 Forbidden`},
		{"registry-limit", pull + `unexpected status from HEAD request to https://r.io/v2/a/manifests/1?ns=r.io: 429 Too Many Requests`},
		{"registry-limit", pull + `pulling from host r.io failed with status code [manifests 1]: 429 Too Many Requests`},
		{"registry-limit", `failed to pull and unpack image "a:1": failed to copy: httpReadSeeker: failed open: unexpected status code https://r.io/v2/a/manifests/1: 429 Too Many Requests - Server message: toomanyrequests`},
		{"registry-broken", pull + `unexpected status from HEAD request to https://r.io/v2/a/manifests/1: 503 Service Unavailable`},
		{"dns-no-host", request + `dial tcp: lookup r.io on 10.0.0.2:53: no such host`},
		{"dns-mute", request + `dial tcp: lookup r.io on 10.0.0.2:53: read udp 10.0.0.9:4->10.0.0.2:53: i/o timeout`},
		{"dns-mute", request + `dial tcp: lookup r.io: Try again`},
		{"registry-unreachable", request + `dial tcp 10.0.0.3:5000: connect: connection refused`},
		{"registry-certificate", request + `tls: failed to verify certificate: x509: certificate signed by unknown authority`},
		{"registry-http", request + `http: server gave HTTP response to HTTPS client`},
		{"sandbox-image", `failed to start sandbox ` + id + `: failed to get sandbox image "pause:3": ` + pull + `pull access denied`},
		{"cni-addresses", add + `failed to allocate for range 0: no IP addresses available in range set: 10.0.0.1-10.0.0.6`},
		{"cni-bridge", add + `failed to set bridge addr: "cni0" already has an IP address different from 10.0.1.1/24`},
		{"cni-program", add + `failed to find plugin "bridge" in path [/opt/cni/bin]`},
		{"cni-version", add + `incompatible CNI versions; config is "1.0.0", plugin supports ["0.4.0"]`},
		{"cni-agent-file", add + `loadFlannelSubnetEnv failed: open /run/flannel/subnet.env: no such file or directory`},
		{"cni-add-denied", add + `error getting ClusterInformation: connection is unauthorized: Unauthorized`},
		{"cni-add-refused", add + `dial unix /run/agent.sock: connect: no such file or directory`},
		{"cni-del-denied", del + `error getting ClusterInformation: connection is unauthorized: Unauthorized`},
		{"cni-del-refused", del + `error getting ClusterInformation: Get "https://10.96.0.1:443/apis/x": dial tcp 10.96.0.1:443: connect: connection refused`},
		{"cni-del", del + `anything else`},
		{"netns-busy", `failed to remove network namespace for sandbox ` + id + `: failed to remove netns: unlinkat /run/netns/cni-1: device or resource busy`},
		{"subpath", `failed to prepare subPath for volumeMount "data"`},
		{"hostpath-mkdir", spec + `failed to apply OCI options: failed to mkdir "/data": mkdir /data: read-only file system`},
		{"mount-propagation", spec + `failed to generate spec: path "/a" is mounted on "/" but it is not a shared mount`},
		{"mount-type", runc + `error mounting "/a" to rootfs at "/b": mount src=/a, dst=/b, flags=MS_BIND: not a directory: unknown`},
		{"mount-readonly", runc + `error mounting "/a" to rootfs at "/b/c": create mountpoint for /b/c mount: mkdirat /b/c: read-only file system`},
		{"program-absent", runc + `exec: "app": executable file not found in $PATH: unknown`},
		{"program-absent", oci + "executable file `app` not found in $PATH: No such file or directory: unknown"},
		{"program-denied", runc + `exec: "/app": permission denied`},
		{"program-denied", oci + `open executable: Permission denied`},
		{"workdir", runc + `chdir to cwd ("/w") set in config.json failed: permission denied`},
		{"env-nul", runc + `invalid environment variable "A": value contains nul byte (\x00)`},
		{"handler", `unable to get OCI runtime for sandbox ` + id + `: no runtime for "kata" is configured`},
		{"shim-absent", `failed to create containerd task: failed to start shim: failed to resolve runtime path: runtime "x" binary not installed`},
		{"object-absent", `secret "db" not found`},
		{"key-absent", `couldn't find key PW in Secret shop/db`},
		{"root", `container has runAsNonRoot and image will run as root`},
		{"no-command", spec + `failed to apply OCI options: no command specified`},
		{"user-absent", `failed to create containerd container: mount callback failed on /tmp/m: no users found`},
		{"seccomp-profile", `failed to create containerd container: cannot load seccomp profile "/p.json": open /p.json: no such file or directory`},
		{"apparmor-profile", `failed to get container spec opts: failed to generate apparmor spec opts: apparmor profile not found p`},

		// CRI-O.
		{"registry-login", crio + `reading manifest 1 in r.io/a: authentication required; artifact err: get manifest: build image source`},
		{"registry-login", crio + `reading manifest 1 in r.io/a: requested access to the resource is denied`},
		{"registry-limit", crio + `reading manifest 1 in r.io/a: StatusCode: 429, ""; artifact err: again`},
		{"registry-broken", crio + `reading manifest 1 in r.io/a: received unexpected HTTP status: 503 Service Unavailable`},
		{"image-absent", crio + `(Mirrors also failed: [m.io/a:1: reading manifest 1 in m.io/a: authentication required]): r.io/a:1: reading manifest 1 in r.io/a: manifest unknown`},
		{"registry-unreachable", `Back-off pulling image "a:1": RegistryUnavailable: image pull failed for r.io/a:1 because the registry is unavailable: ` + crio +
			`pinging container registry r.io: Get "http://r.io/v2/": dial tcp 10.0.0.3:80: connect: connection refused`},
		{"image-short-name", `Failed to inspect image "": rpc error: code = Unknown desc = short-name "shop:1" did not resolve to an alias and no unqualified-search registries are defined in "/etc/containers/registries.conf"`},
		{"pause-image", `creating pod sandbox with name "k8s_web_shop_uid_0": ` + crio + `reading manifest 1 in r.io/a: manifest unknown`},
		{"cni-addresses", `failed to create pod network sandbox k8s_web_shop_uid_0(a1): error adding pod shop_web to CNI network "n": plugin type="bridge" failed (add): ` +
			`failed to allocate for range 0: no IP addresses available in range set: 10.88.0.1-10.88.0.2`},
		{"cni-del-denied", `network teardown failed for pod sandbox k8s_web_shop_uid_0(a1): error removing pod shop_web from CNI network "n": plugin type="calico" failed (delete): Unauthorized`},
		{"no-command", `no command specified`},
		{"user-absent", `get exec user: unable to find user ghost: no matching entries in passwd file`},
		{"handler", `failed to find runtime handler kata from runtime list map[]`},
		{"image-absent", crio + `reading manifest 1 in r.io/a: manifest unknown; artifact err: get manifest: reading manifest 1 in r.io/a: manifest unknown`},
		{"image-absent", crio + `reading manifest 1 in r.io/a: StatusCode: 404, "<html>"`},
		{"registry-unreachable", `RegistryUnavailable: ` + crio + `pinging container registry r.io: Get "https://r.io/v2/": dial tcp 10.0.0.3:443: connect: connection refused; artifact err: again`},
		{"program-absent", `container create failed: time="2026-05-01T12:00:00Z" level=error msg="runc create failed: unable to start container process: ` +
			`error during container init: exec: \"/no/such\": stat /no/such: no such file or directory"`},

		// A pod's own words pick no row.
		{"program-absent", runc + `exec: "permission denied": executable file not found in $PATH`},
		{"program-denied", runc + `exec: "/x: executable file not found in $PATH": permission denied`},
		{"", runc + `error mounting "/a" to rootfs at "/not a directory": invalid argument`},
		{"", runc + `exec: "/permission denied": stat /permission denied: too many levels of symbolic links`},
		{"", `failed to pull and unpack image "r.io/toomanyrequests:429": unexpected EOF`},
		{"", pull + `unexpected status from HEAD request to https://r.io/v2/a/manifests/429: 400 Bad Request: pull access denied`},
		{"", add + `bad annotation: failed to find plugin "x" in path [/]`},
		{"", add + `bad annotation: Unauthorized`},
	} {
		text := redact.Reported(c[1])
		got, _ := Match(text)
		if delete(unused, got.Name); got.Name != c[0] {
			t.Errorf("%s\nis %q, want %q", text, got.Name, c[0])
		}
	}
	if len(unused) > 0 {
		t.Errorf("rows with no example: %v", unused)
	}
	if got, _ := Match(redact.Error(request + `net/http: TLS handshake timeout`)); got.Host != "r.io:5000" {
		t.Errorf("the host is %q", got.Host)
	}
}

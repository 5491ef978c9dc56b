package errtable

const (
	// status begins a registry's answer, in the words of containerd 2, of 1.6 and of CRI-O.
	status = `(?:unexpected status(?: code(?: ` + name + `)?| from \w+ request to ` + name + `)?:? |` +
		`pulling from host ` + name + ` failed with status code (?:\[[^]]*\]|` + name + `): |received unexpected HTTP status: |StatusCode: )`
	dial   = `(?:proxyconnect tcp: )?dial tcp`
	lookup = dial + `: lookup (?:` + host + `|` + name + `)(?: on ` + name + `)?: `
	// program begins what runc and crun say of a program that they cannot run.
	program = `(?:exec:? |(?:open )?executable\b|the path )`
	// mounting begins what they say of a mount.
	mounting = `(?:error mounting|mount|mkdir|creat\w+|open(?:at2)?) `
	denied   = `(?:connection is unauthorized: )?(?:Unauthorized|the server has asked for the client to provide credentials.*)$`
	refused  = `dial (?:tcp|unix) ` + name + ` (?:connect: (?:connection refused|no such file or directory|no route to host)|i/o timeout)$|` +
		`unable to connect to Cilium (?:daemon|agent)`
	unrunnable = `failed to find plugin ` + name + ` in path `

	showSecrets   = `kubectl -n {namespace} get pod {pod} -o 'jsonpath={.spec.imagePullSecrets}'`
	showVolumes   = `kubectl -n {namespace} get pod {pod} -o 'jsonpath={.spec.volumes}'`
	showSecurity  = `kubectl -n {namespace} get pod {pod} -o 'jsonpath={..securityContext}'`
	listObjects   = `kubectl -n {namespace} get secrets,configmaps`
	listNodesPods = `kubectl get pods -A -o wide --field-selector spec.nodeName={node}`
	showNode      = `kubectl get node {node} -o wide -L kubernetes.io/arch`
	tryResolver   = `grep ^nameserver /etc/resolv.conf; getent hosts {hostname} || echo no address`
	tryRegistry   = `curl -sSv --max-time 10 https://{host}/v2/`
	showRuntime   = `crictl info`
)

// table is tried in order. A pattern is compared, whatever its case, with the start of what the wrappers leave. If it
// reaches past a name that may have spaces in it, it must reach to the end.
var table = []Row{
	// Pulls.
	{
		Name: "image-name", pattern: `Failed to apply default image tag `,
		Means:  "the image's name is not valid",
		Advice: "write it as REGISTRY/REPOSITORY:TAG, with the repository in lower case and no scheme, space or login", Field: "image",
	}, {
		Name: "image-short-name", during: pulling, pattern: `short-name ` + name + ` did not resolve|short name mode is enforcing`,
		Means:  "the image's name names no registry, and the node does not choose one",
		Advice: "write it in full, as in docker.io/library/nginx", Field: "image",
	}, {
		Name: "image-never", pattern: `Container image ` + name + ` is not present with pull policy of Never`,
		Means:  "imagePullPolicy is Never, and the image is not on the node, or only with another pod's pull secret",
		Advice: "load the image onto the node, give the pod that secret, or change the policy", Field: "imagePullPolicy",
	}, {
		Name: "image-platform", during: pulling, pattern: `no match for platform in manifest|choosing an image from manifest list ` + name + `: no image found`,
		Means:  "the image has no variant for the node's architecture and operating system",
		Advice: "build it for this node's platform, or keep the pod off such nodes with a nodeSelector", Command: showNode,
	}, {
		Name: "image-absent", during: pulling, pattern: name + `: not found$|(?:manifest|name) unknown|StatusCode: 404`,
		Means:  "its repository or tag was not found in the registry",
		Advice: "correct the name or the tag, or push the image", Field: "image",
	}, {
		Name: "registry-login", during: pulling,
		pattern: `pull access denied|no basic auth credentials|authentication required|unauthorized\b|(?:requested access to the resource is )?denied\b|` +
			`unable to retrieve auth token: invalid username|` + status + `40[13]\b`,
		Means:  "the registry denies access, as some also do for a repository that does not exist",
		Advice: "check the image's name, and that the pod has a pull secret with a valid login for this registry", Command: showSecrets,
	}, {
		Name: "registry-limit", during: pulling, pattern: status + `429\b|toomanyrequests:|too many requests to registry`, Passes: true,
		Means: "the registry limits the rate of pulls, and has answered 429 Too Many Requests",
		Advice: "wait for the limit to pass, or pull through a mirror; a login often has a higher limit, " +
			"so see whether the pod has a pull secret", Command: showSecrets,
	}, {
		Name: "registry-broken", during: pulling, pattern: status + `5\d\d\b`, Vague: true, OnNode: true,
		Means:  "the registry, or a proxy before it, answers with a server error",
		Advice: "see whether the registry is well; the kubelet keeps trying", Command: tryRegistry,
	}, {
		Name: "dns-no-host", during: pulling, pattern: lookup + `no such host$`, OnNode: true,
		Means:  "the node's DNS server does not know the registry's name",
		Advice: "check the name's spelling and the node's resolver, which a pull uses in place of the cluster's DNS", Command: tryResolver,
	}, {
		Name: "dns-mute", during: pulling, OnNode: true,
		pattern: lookup + `(?:.*(?:i/o timeout|connection refused|unreachable|no route to host)|server misbehaving|try again|temporary failure in name resolution)$`,
		Means:   "the node's DNS server gives no answer for the registry's name",
		Advice:  "check that the node can reach its own DNS servers, which a pull uses in place of the cluster's DNS", Command: tryResolver,
	}, {
		Name: "registry-unreachable", during: pulling, Vague: true, OnNode: true,
		pattern: dial + ` ` + name + ` (?:i/o timeout|connect: [a-z ]+)$|net/http: TLS handshake timeout$`,
		Means:   "the node cannot connect to the registry",
		Advice:  "check the registry's address, the firewalls on the way, and the runtime's proxy settings", Command: tryRegistry,
	}, {
		Name: "registry-certificate", during: pulling, pattern: `(?:tls: failed to verify certificate: )?x509: `, Vague: true, OnNode: true,
		Means:  "the node does not accept the registry's certificate",
		Advice: "check the certificate's names and dates, the node's clock, and that the runtime trusts its issuer", Command: tryRegistry,
	}, {
		Name: "registry-http", during: pulling, pattern: `http: server gave HTTP response to HTTPS client$`, OnNode: true,
		Means:  "the registry speaks plain HTTP, and the runtime expects HTTPS",
		Advice: "give the registry a certificate, or allow plain HTTP for it in the runtime's registry settings", Command: tryRegistry,
	}, {
		Name: "sandbox-image", pattern: `failed to get sandbox image |(?-i:failed to pull image )`, Vague: true, OnNode: true,
		Means:   "the runtime cannot pull its own sandbox (pause) image",
		Advice:  "check that the node can pull the image that the runtime is set to use; the pod's pull secrets do not apply to it",
		Command: `containerd config dump | grep -E 'sandbox(_image)? ='`,
	}, {
		Name: "pause-image", pattern: `creating pod sandbox with name ` + name + `: (?:unable to pull|initializing source)`, Vague: true, OnNode: true,
		Means:  "the runtime cannot pull its own sandbox (pause) image",
		Advice: "check that the node can pull CRI-O's pause_image, with pause_image_auth_file if it needs a login", Command: `crictl info | grep sandboxImage`,
	},

	// CNI.
	{
		Name: "cni-addresses", during: addingNetwork, OnNode: true,
		pattern: `failed to allocate for range \d+: no IP addresses available in range set|(?:add cmd: )?failed to assign an IP address to container|` +
			`unable to allocate IP via local cilium agent: .*(?:range is full|No more IPs available|all CIDR ranges are exhausted)`,
		Means:  "the CNI plugin has no IP addresses available in the node's range",
		Advice: "compare the node's pods with the size of its range or subnet", Command: listNodesPods,
	}, {
		Name: "cni-bridge", during: addingNetwork, OnNode: true,
		pattern: `failed to set bridge addr: ` + name + ` already has an IP address different from `,
		Means:   "the node's bridge has an address from another pod range than the one now configured",
		Advice:  "compare the bridge's address with the node's pod range; if it is left from an earlier network, drain and reboot the node",
		Command: `ip address show type bridge`,
	}, {
		Name: "cni-program", during: addingNetwork, pattern: unrunnable, OnNode: true,
		Means:  "the node's CNI configuration names a plugin that is not installed",
		Advice: "install the plugin, or remove the configuration if it is left from another network", Command: showRuntime,
	}, {
		Name: "cni-version", during: addingNetwork, pattern: `incompatible CNI versions`, OnNode: true,
		Means:  "a CNI plugin does not support the cniVersion of the node's configuration",
		Advice: "upgrade the plugins, or lower cniVersion", Command: showRuntime,
	}, {
		Name: "cni-agent-file", during: addingNetwork, OnNode: true, Agent: true,
		pattern: `(?:loadFlannelSubnetEnv failed: |failed to load flannel 'subnet.env' file: )?open /run/flannel/subnet.env: no such file|` +
			`stat /var/lib/calico/nodename: no such file`,
		Means:  "the network's agent has not set up this node",
		Advice: "check that the network plugin's own pod runs on this node", Command: listNodesPods,
	}, {
		Name: "cni-add-denied", during: addingNetwork, pattern: denied, OnNode: true, Agent: true,
		Means:  "the API server refuses the CNI plugin's credentials",
		Advice: "restart the network plugin's own pod on this node, which writes them anew", Command: listNodesPods,
	}, {
		Name: "cni-add-refused", during: addingNetwork, pattern: refused, Vague: true, OnNode: true, Agent: true,
		Means:  "the CNI plugin cannot reach its agent or datastore",
		Advice: "check that the network plugin's own pod runs on this node, and can reach the API server", Command: listNodesPods,
	}, {
		Name: "cni-del-denied", during: removingNetwork, pattern: denied, OnNode: true, Agent: true,
		Means:  "the CNI plugin cannot release the pod's network, as the API server refuses its credentials",
		Advice: "restart the network plugin's own pod on this node, which writes them anew; a forced deletion would leave the sandbox behind", Command: listNodesPods,
	}, {
		Name: "cni-del-refused", during: removingNetwork, pattern: refused, Vague: true, OnNode: true, Agent: true,
		Means:  "the CNI plugin cannot release the pod's network, as it cannot reach its agent or datastore",
		Advice: "check that the network plugin's own pod runs on this node; a forced deletion would leave the sandbox behind", Command: listNodesPods,
	}, {
		Name: "cni-del", during: removingNetwork, Vague: true, OnNode: true, Agent: true,
		Means:  "CNI fails to release the pod's network, and the sandbox stays until it succeeds",
		Advice: "read the log of the network plugin's own pod on this node; a forced deletion would leave the sandbox behind", Command: listNodesPods,
	}, {
		Name: "netns-busy", pattern: `failed to remove network namespace for sandbox ` + name + `: .*device or resource busy$`, OnNode: true,
		Means: "the runtime cannot remove the file of the pod's network namespace, which is still mounted somewhere else",
		Advice: "set fs.may_detach_mounts to 1 if the kernel has it, or unmount the other copy; " +
			"a forced deletion would leave the sandbox behind", Command: `grep netns /proc/1/mountinfo`,
	},

	// Volumes.
	{
		Name: "selinux-conflict", pattern: `conflicting SELinux labels of volume `,
		Means:  "another pod on the node has the volume mounted with a different SELinux label",
		Advice: "give both pods the same seLinuxOptions, or set seLinuxChangePolicy: Recursive in both", Command: showSecurity,
	}, {
		Name: "pod-certificate", pattern: `\[?credential bundle is not issued yet`, Passes: true,
		Means:  "the signer of the volume's podCertificate has not issued it yet",
		Advice: "check that a controller for its signerName runs", Command: `kubectl -n {namespace} get podcertificaterequests`,
	}, {
		Name: "subpath", pattern: `failed to (?:prepare subPath|create subPath directory) for volumeMount `,
		Means:  "the kubelet cannot prepare a volume's subPath",
		Advice: "check that the subPath stays inside the volume, and exists if the volume is read-only; the kubelet's log has the reason", Field: "volumeMounts",
	}, {
		Name: "hostpath-mkdir", during: specifying, pattern: `failed to mkdir `, Vague: true,
		Means:  "a host path of the pod does not exist, and the runtime cannot create it",
		Advice: "correct the hostPath, or choose one where the node's filesystem can be written", Command: showVolumes,
	}, {
		Name: "mount-propagation", during: specifying, pattern: `path ".*" is mounted on ".*" but it is not a shared (?:or slave )?mount$`,
		Means:  "a volume asks for mount propagation, but the node's mount under it is private",
		Advice: "remove mountPropagation, or ask the node's operator to make that mount shared", Field: "volumeMounts",
	}, {
		Name: "mount-type", during: starting, pattern: mounting + hidden + `(?:not a directory|is a directory)$`,
		Means:  "a volume puts a directory where the container has a file, or the reverse",
		Advice: "correct the mountPath; to mount one file use subPath, and check that the volume has that file", Field: "volumeMounts",
	}, {
		Name: "mount-readonly", during: starting, pattern: mounting + hidden + `read-only file system$`,
		Means:  "a mount point would have to be made inside a read-only mount",
		Advice: "move the mountPath out from under the read-only volume, such as a ConfigMap or a Secret", Field: "volumeMounts",
	},

	// The OCI runtime.
	{
		Name: "program-absent", during: starting, pattern: program + hidden + `(?:not found(?: in \$PATH)?|no such file or directory)$`,
		Means:  "its executable file was not found in the image",
		Advice: "correct the command; its first word must be a program alone, and the image may have no shell", Field: "command",
	}, {
		Name: "program-denied", during: starting, pattern: program + hidden + `(?:permission denied|is a directory|operation not permitted|not executable|not a regular file)$`,
		Means:  "its command is not a file that the container's user may execute",
		Advice: "correct the command, or make the file executable in the image or with its volume's defaultMode", Field: "command",
	}, {
		Name: "workdir", during: starting, pattern: `chdir\b`, Vague: true,
		Means:  "it cannot enter its working directory",
		Advice: "correct workingDir, or let the container's user enter it", Field: "workingDir",
	}, {
		Name: "env-nul", during: starting, pattern: `(?:invalid environment variable|setenv\b)`,
		Means:  "an environment variable has a name or a value that Linux does not allow, such as a NUL byte",
		Advice: "mount binary data from a Secret or ConfigMap as a file", Field: "envFrom",
	}, {
		Name: "handler", pattern: `(?:unable to get OCI runtime for sandbox ` + name + `|failed to get sandbox runtime): no runtime for |failed to find runtime handler `, OnNode: true,
		Means:  "the node's runtime has no handler for the pod's RuntimeClass",
		Advice: "configure the handler on this node, or give the RuntimeClass a nodeSelector", Command: `kubectl get runtimeclasses`,
	}, {
		Name: "shim-absent", pattern: `failed to resolve runtime path: |runtime ` + name + ` binary not installed`, OnNode: true,
		Means:  "the shim of the pod's runtime handler is not installed",
		Advice: "install it where the runtime looks for it", Command: showRuntime,
	},

	// A container's configuration.
	{
		Name: "object-absent", pattern: `(?:secret|configmap) ` + name + ` not found`,
		Means:  "a Secret or ConfigMap is missing",
		Advice: "create it in the pod's namespace, or mark the reference as optional; the kubelet keeps trying", Command: listObjects,
	}, {
		Name: "key-absent", pattern: `couldn't find key `,
		Means:  "a Secret or ConfigMap lacks a key",
		Advice: "add the key, or mark the reference as optional; the kubelet keeps trying", Field: "env[*].valueFrom",
	}, {
		Name: "root", pattern: `container has runAsNonRoot |container's runAsUser `,
		Means:  "runAsNonRoot is set, and the user is root or not a number",
		Advice: "set securityContext.runAsUser to a number other than 0", Command: showSecurity,
	}, {
		Name: "no-command", during: specifying, pattern: `no command specified$`,
		Means:  "neither the image nor the pod gives a command",
		Advice: "set the container's command, or give the image an entrypoint", Field: "command",
	}, {
		Name: "user-absent", during: specifying, pattern: `(?:mount callback failed on ` + name + ` )?no users found$|(?:get exec user: )?unable to find user `,
		Means:  "the image names a user that it does not have",
		Advice: "set securityContext.runAsUser to a number, or correct the image's USER", Command: showSecurity,
	}, {
		Name: "seccomp-profile", during: specifying, pattern: `(?:failed to generate seccomp spec opts: )?cannot load seccomp profile `,
		Means:  "the node cannot load the pod's seccomp profile",
		Advice: "correct localhostProfile, or ask the node's operator to install that profile", Command: showSecurity,
	}, {
		Name: "apparmor-profile", during: specifying, pattern: `(?:failed to generate apparmor spec opts: )?apparmor profile not found `,
		Means:  "the pod's AppArmor profile is not loaded on the node",
		Advice: "correct localhostProfile, or ask the node's operator to load that profile", Command: showSecurity,
	},
}

package kubelet

import (
	"cmp"
	"os"
	"strings"
)

// KubeliteArgsFile is where MicroK8s keeps the kubelet's flags.
const KubeliteArgsFile = "/var/snap/microk8s/current/args/kubelet"

// kubeliteSettings reads the kubelet's flags as kubelite does: quotes are dropped, and variables are its own.
func kubeliteSettings(args, environ []string, cwd string) Settings {
	env := map[string]string{}
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	text, err := os.ReadFile(cmp.Or(flagValue(args, "kubelet-args-file"), KubeliteArgsFile))
	var flags []string
	for line := range strings.Lines(strings.NewReplacer(`"`, "", "'", "").Replace(string(text))) {
		if strings.HasPrefix(strings.TrimSpace(line), "#") {
			continue
		}
		for word := range strings.FieldsSeq(line) {
			flags = append(flags, os.Expand(word, func(name string) string { return env[name] }))
		}
	}
	s := ReadSettings(flags, cwd)
	s.markIncomplete(err)
	return s
}

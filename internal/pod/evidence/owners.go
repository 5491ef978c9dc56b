package evidence

// Owners returns the pod's UID for the ID of each sandbox and container that the runtime lists, or that one of the
// steps names.
func (r Runtime) Owners(steps ...Snapshot) map[string]string {
	owners := map[string]string{}
	for uid, pod := range r.Pods {
		for _, id := range pod.IDs() {
			owners[id] = uid
		}
	}
	for _, s := range steps {
		if s.Pod.UID != "" {
			owners[s.SandboxID], owners[s.ContainerID] = s.Pod.UID, s.Pod.UID
		}
	}
	delete(owners, "")
	return owners
}

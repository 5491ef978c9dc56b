package evidence

import "time"

// PluginKind is the protocol that a plugin speaks, in the words that a summary uses.
type PluginKind string

// The kinds of plugin.
const (
	CSIDriver          PluginKind = "CSI driver"
	DRADriver          PluginKind = "DRA driver"
	DevicePlugin       PluginKind = "device plugin"
	CredentialProvider PluginKind = "credential provider"
	Snapshotter        PluginKind = "snapshotter"
	NRIPlugin          PluginKind = "NRI plugin"
)

// PluginClients has, for each kind of plugin, a part of the names of the functions that call it, up to the method's name.
var PluginClients = map[PluginKind][]string{
	CSIDriver:          {"/volume/csi.(*csiDriverClient)."},
	DRADriver:          {"/dra/plugin.(*DRAPlugin).", "/dra/plugin.(*Plugin)."},
	DevicePlugin:       {".(*devicePluginClient).", "/devicemanager.(*endpointImpl)."},
	CredentialProvider: {"/credentialprovider/plugin."},
	Snapshotter:        {"/snapshots/proxy.(*proxySnapshotter)."},
	NRIPlugin:          {"/nri/pkg/adaptation.(*plugin)."},
}

// Plugin is a program that the kubelet or the runtime calls.
type Plugin struct {
	Kind PluginKind
	// Name is the one that Kubernetes or the runtime knows it by, such as a driver's or a resource's.
	Name   string
	Socket string
	// PID is zero if no process serves it, or none was found.
	PID int
	// Dead is set if nothing listens on Socket.
	Dead bool
	// Default is set for the snapshotter of the pods whose runtime handler names no other.
	Default bool

	// The collector of processes adds these. Pod is zero for a plugin that runs in none, and Process if it was not read.
	Pod     PodRef
	Process Process
}

// Drivers is what is known of the CSI and DRA drivers as a whole. Each is in Node.Plugins.
type Drivers struct {
	// Registry is the directory in which they register with the kubelet. It is empty unless every socket in it is accounted
	// for, so that a driver that is not listed is not there.
	Registry string
	// Checkpoint is the file in which the kubelet records resource claims.
	Checkpoint string
}

// DeviceClaim is one DRA driver's part in one of a pod's resource claims.
type DeviceClaim struct {
	Name, Driver string
	// Prepared is set once the driver has given the kubelet its devices.
	Prepared bool
}

// Plugin finds a plugin. Of several instances, as during an upgrade, it takes the first that is not dead. If there is
// none, the result has only the kind and the name.
func (n *Node) Plugin(kind PluginKind, name string) (plugin Plugin, found bool) {
	plugin = Plugin{Kind: kind, Name: name}
	for _, p := range n.Plugins {
		if p.Kind == kind && p.Name == name && (!found || plugin.Dead) {
			plugin, found = p, true
		}
	}
	return plugin, found
}

// ProviderLimit is how long the kubelet lets a credential provider run. It then kills it, and pulls without its answer.
const ProviderLimit = time.Minute

// ProviderUse is an image that the kubelet sees to next for a pod, and a credential provider that it asks about it.
type ProviderUse struct {
	Provider, Image string
	// Killed has the times at which the provider's latest runs, for whichever pod, reached ProviderLimit.
	Killed []time.Time
}

package evidence

import "time"

// ProviderLimit is how long the kubelet lets a credential provider run. It then kills it, and pulls without its answer.
const ProviderLimit = time.Minute

// ProviderUse is an image that the kubelet sees to next for a pod, and a credential provider that it asks about it.
type ProviderUse struct {
	Provider, Image string
	// Killed has the times at which the provider's latest runs, for whichever pod, reached ProviderLimit.
	Killed []time.Time
}

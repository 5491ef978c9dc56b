package diagnose

// Pull is what the runtime's content store shows of the image that a pod is waiting for.
type Pull struct{}

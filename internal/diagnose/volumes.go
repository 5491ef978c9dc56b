package diagnose

// Volumes is what the kubelet's folder shows of a pod's volumes.
type Volumes struct{}

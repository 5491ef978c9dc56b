package diagnose

// Host is what /proc and the shim show of one pod.
type Host struct{}

// NodeHost is what /proc shows of the node as a whole.
type NodeHost struct{}

// facts lists all that was seen, whether or not it proves anything.
func (h Host) facts() []Fact { return nil }

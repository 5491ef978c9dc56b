package pulls

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	content "github.com/containerd/containerd/api/services/content/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// fingerprint changes when a download begins, moves, ends or passes to another pull, and when a pull goes on to unpack
// another layer.
func fingerprint(held []*lease, ingests map[string]*content.Status) string {
	var lines []string
	for _, l := range held {
		for _, ref := range l.ingests {
			lines = append(lines, fmt.Sprintf("%q downloads %q", l.id, ref))
		}
		for _, chain := range l.extracting {
			lines = append(lines, fmt.Sprintf("%q unpacks %q", l.id, chain))
		}
	}
	for _, ingest := range ingests {
		lines = append(lines, fmt.Sprintf("%q is at %d", ingest.GetRef(), ingest.GetOffset()))
	}
	slices.Sort(lines)
	sum := sha256.Sum256([]byte(strings.Join(lines, "\n")))
	return hex.EncodeToString(sum[:16])
}

// nextDownloads follows the previous inspection's value with this one's. Counting from an inspection, rather than from
// containerd's timestamps, keeps a step of the wall clock from passing for a stall.
func nextDownloads(previous evidence.Downloads, fingerprint string, now time.Time) evidence.Downloads {
	next := evidence.Downloads{Fingerprint: fingerprint, Since: now}
	if previous.Fingerprint == fingerprint && previous.Since.Before(now) {
		// This puts a time that was read from JSON back on the monotonic clock.
		next.Since = now.Add(previous.Since.Sub(now))
	}
	return next
}

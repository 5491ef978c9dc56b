package config

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	"github.com/dustin/go-humanize"

	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	maxValue      = 4096
	maxSocketPath = 107 // sun_path, less its NUL
)

// A check returns the normal form of a value, or says what is wrong with it.
type check func(string) (string, error)

// quote makes a value from the file safe and short enough for a message.
func quote(s string) string { return `"` + safetext.Line(s, 80) + `"` }

func plainText(s string) (string, error) {
	if len(s) > maxValue {
		return "", fmt.Errorf("the value is longer than %d bytes", maxValue)
	}
	if safetext.Line(s, maxValue) != s {
		if strings.ContainsAny(s, "?#@") { // it may be an address with a secret in it
			return "", errors.New("the value has characters that cannot be printed")
		}
		return "", fmt.Errorf("%s has characters that cannot be printed", quote(s))
	}
	return strings.TrimSpace(s), nil
}

func filePath(s string) (string, error) {
	if !filepath.IsAbs(s) {
		return "", fmt.Errorf("%s is not an absolute path", quote(s))
	}
	return filepath.Clean(s), nil
}

func socketPath(s string) (string, error) {
	path := s
	if scheme, rest, ok := strings.Cut(s, ":"); ok && strings.EqualFold(scheme, "unix") {
		path = strings.TrimPrefix(rest, "//")
	}
	if !filepath.IsAbs(path) {
		return "", fmt.Errorf("%s is not a Unix socket; write it as /run/x.sock or unix:///run/x.sock", quote(s))
	}
	if path = filepath.Clean(path); len(path) > maxSocketPath {
		return "", fmt.Errorf("%s is longer than the %d bytes that a socket's path may have", quote(path), maxSocketPath)
	}
	return path, nil
}

// nodeName is in lower case, as the kubelet registers it.
func nodeName(s string) (string, error) {
	if len(s) > safetext.MaxName || strings.ContainsAny(s, " /,=") {
		return "", fmt.Errorf("%s is not a node's name", quote(s))
	}
	return strings.ToLower(s), nil
}

func listenAddress(s string) (string, error) {
	_, port, err := net.SplitHostPort(s)
	if err != nil || !validPort(port) || strings.ContainsAny(s, "/ ") {
		return "", fmt.Errorf("%s is not HOST:PORT; write 127.0.0.1:9464, or :9464 for every address", quote(s))
	}
	return s, nil
}

func validPort(s string) bool {
	_, err := strconv.ParseUint(s, 10, 16)
	return err == nil
}

func collectorAddress(s string) (string, error) {
	if strings.Contains(s, "@") {
		// The value is left out of the message, and refused, because "crilens config" would print it.
		return "", errors.New("the address must not hold credentials; put them in OTEL_EXPORTER_OTLP_HEADERS")
	}
	full := s
	if !strings.Contains(s, "://") {
		full = "http://" + s
	}
	u, err := url.Parse(full)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" || u.Port() != "" && !validPort(u.Port()) {
		return "", fmt.Errorf("%s is not HOST:PORT or an http:// or https:// URL", quote(redact.URL(s)))
	}
	return s, nil
}

func otlpProtocol(s string) (string, error) {
	switch strings.ToLower(s) {
	case "grpc", "http/json":
		return strings.ToLower(s), nil
	case "http", "http/protobuf":
		return "http/protobuf", nil
	}
	return "", fmt.Errorf("%s is none of grpc, http/protobuf and http/json", quote(s))
}

func parseBool(s string) (bool, error) {
	switch strings.ToLower(s) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%s is neither true nor false", quote(s))
}

// parseWorkloads bounds a number that each brings some twenty series.
func parseWorkloads(s string) (int, error) {
	if n, err := strconv.Atoi(s); err == nil && n >= 0 && n <= 1000 {
		return n, nil
	}
	return 0, fmt.Errorf("%s is not a number from 0 to 1000", quote(s))
}

// parseLimit reads a positive duration, or "never".
func parseLimit(s string) (limit, error) {
	if strings.EqualFold(s, "never") {
		return never, nil
	}
	number, notNumber := strconv.ParseFloat(s, 64)
	d, err := time.ParseDuration(spacedUnit().ReplaceAllString(s, "$1"))
	switch {
	case d < 0 || number < 0:
		return 0, fmt.Errorf("%s is negative; write never to switch it off", quote(s))
	case d == 0 && (err == nil || notNumber == nil && number == 0):
		return 0, fmt.Errorf("%s is no time at all; write never to switch it off", quote(s))
	case notNumber == nil:
		return 0, fmt.Errorf("%s has no unit; write a duration such as 30s, 5m or 1h30m", quote(s))
	case err != nil:
		return 0, fmt.Errorf("%s is not a duration; write one such as 30s, 5m or 1h30m, or never", quote(s))
	}
	return limit(d), nil
}

// spacedUnit matches the spaces around a unit, as in "1 m 30 s". One between digits, as in "1 30s", stays an error.
var spacedUnit = lazy.Regexp(`\s*(\pL+)\s*`)

// MarshalYAML is the inverse of parseLimit.
func (l limit) MarshalYAML() (any, error) {
	d := time.Duration(l)
	if d <= 0 {
		return "never", nil
	}
	if exact, err := time.ParseDuration(safetext.Duration(d)); err == nil && exact == d {
		return safetext.Duration(d), nil
	}
	return d.String(), nil
}

// parseHistorySize reads a number of bytes, with a unit as Kubernetes writes it or with a B after that.
func parseHistorySize(s string) (int64, error) {
	const least, most = 1 << 20, 1 << 30
	size, err := humanize.ParseBytes(s)
	switch {
	case err != nil:
		return 0, fmt.Errorf("%s is not a size; write one such as 32MiB, or 0 to keep no history", quote(s))
	case size > most:
		return 0, fmt.Errorf("%s is more than the limit of 1GiB", quote(s))
	case size != 0 && size < least:
		return 0, fmt.Errorf("%s is less than 1MiB; write a size with its unit, such as 32MiB, or 0 to keep no history", quote(s))
	}
	return int64(size), nil
}

// formatSize is the inverse of parseHistorySize.
func formatSize(size int64) string {
	if size%(1<<20) == 0 {
		return fmt.Sprintf("%dMiB", size>>20)
	}
	return fmt.Sprintf("%dB", size)
}

// nearest returns the name that word most likely stands for, and whether it is near enough to be a typo.
func nearest(word string, names []string) (best string, near bool) {
	word = strings.ToLower(safetext.Line(word, 64))
	least := -1
	for _, name := range names {
		d := levenshtein.ComputeDistance(word, strings.ToLower(name))
		// A part of a name, such as "postStart", is nearer than its count of missing letters says.
		if len(word) >= 4 && strings.Contains(strings.ToLower(name), word) {
			d = (d + 3) / 4
		}
		if least < 0 || d < least {
			best, least = name, d
		}
	}
	return best, least <= max(2, len(word)/2)
}

package answers

import "testing"

func TestOnlyACloseNameIsSuggested(t *testing.T) {
	for _, c := range []struct {
		typed, pod string
		want       bool
	}{
		{"web", "web", true}, // in another namespace
		{"wb", "web", true},
		{"wbe-0", "web-0", true},
		{"Web-0", "web-0", true},
		{"wating", "waiting", true},
		{"chekout-servce", "checkout-service", true},
		{"core", "coredns-7d9f8b6c5d-x2k4p", true},
		{"proxy", "kube-proxy-x2k4p", true},
		{"web-7d9f8b6c5d-x2k4p", "web-7d9f8b6c5d-m9qzt", true},
		{"db", "web", false},
		{"api", "app-0", false},
		{"db-0", "web-0", false},
		{"cache", "apache", false},
		{"app", "snapper", false},
		{"api-7d9f8b6c5d-x2k4p", "web-7d9f8b6c5d-x2k4p", false},
	} {
		if got := resembles(c.typed, c.pod); got != c.want {
			t.Errorf("%s for %s: %t, want %t", c.pod, c.typed, got, c.want)
		}
	}
}

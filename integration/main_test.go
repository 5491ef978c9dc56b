// Package integration tests crilens on a real node.
package integration

import (
	"os"
	"testing"

	"github.com/crilens/crilens/integration/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

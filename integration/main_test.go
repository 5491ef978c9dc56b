// Package integration tests crilens on a real node.
package integration

import (
	"os"
	"testing"

	"github.com/crilens/crilens/integration/internal/lab"
)

// longestFirst has the tests that take longest, from the list at the end of a run. Begun late, they would leave the
// machine idle while the run waits for them.
var longestFirst = []string{
	"TestHelmChart", "TestConditionsInEachMode", "TestPullThatIsCut", "TestHungSnapshotterAndNRIPlugin",
	"TestNodeConditionIsSteady", "TestInstallRecovers", "TestInstallAndUninstall", "TestServiceFailsOpen",
	"TestKubectlPlugin", "TestWhatHoldsUpTheKubelet", "TestTruthOfDrawnPods", "TestWhatReadersOfTheAPI", "TestInstallGuide",
	"TestServiceOutlasts", "TestDriversAreNamed", "TestCauseOfTroubleOnTheWholeNode", "TestObserverBlames",
	"TestDeadlineOfRemovePodSandbox", "TestCausesOfLimits", "TestEventfulHealthyNode", "TestUpgrade",
}

func TestMain(m *testing.M) { os.Exit(lab.Main(m, longestFirst...)) }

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
	"TestHelmChart", "TestServiceFailsOpen", "TestHungSnapshotterAndNRIPlugin", "TestKubectlPlugin", "TestNodeConditionIsSteady",
	"TestPullThatIsCut", "TestConditionsInEachMode", "TestServiceOutlasts", "TestWhatHoldsUpTheKubelet", "TestReloadsFailNoCall",
	"TestDriversAreNamed", "TestSoak", "TestTruthOfDrawnPods", "TestPullsAreCut", "TestInstallAndUninstall", "TestObserverBlames",
	"TestDeadlineOfRemovePodSandbox", "TestInstallRecovers", "TestInstallGuide", "TestImitationsBring", "TestReportIsWritten",
	"TestCauseOf", "TestCausesOf", "TestStalledPull", "TestArm64", "TestHangsWithNoRule", "TestDeadSandbox", "TestEventfulHealthyNode",
	"TestBypassMoves", "TestManyPods", "TestObserveMode", "TestRetriedPull", "TestImitatedK3s", "TestHistoryExplains", "TestUpgrade",
}

func TestMain(m *testing.M) { os.Exit(lab.Main(m, longestFirst...)) }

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
	"TestDeadlines", "TestCausesOfFaultsInForceAtOnce", // favoured, so best while the others are still booting
	"TestWhatTheNodeHasSaid", "TestEverydayFaults", "TestHelmChart", "TestServiceFailsOpen", "TestHungSnapshotterAndNRIPlugin", "TestNodeConditionIsSteady", "TestPullThatIsCut",
	"TestConditionsInEachMode", "TestServiceOutlasts", "TestStartHeldUpByThePodItselfInASnapshot", "TestKubectlPlugin", "TestWaitAnd", "TestPodsWithOneFault",
	"TestWhatHoldsUpTheKubelet", "TestPullsAreCut", "TestSoak", "TestDeadlineOfRemovePodSandbox", "TestReloadsFailNoCall",
	"TestReportIsWritten", "TestTruthOfDrawnPods", "TestObserverBlames", "TestCauseOfTrouble", "TestCauseOfACall",
	"TestInstallRecovers", "TestImitationsBring", "TestStalledPull", "TestInstallAndUninstall", "TestCauseOfAnExhausted",
	"TestDriversAreNamed", "TestDeadSandbox", "TestObserveMode", "TestInstallGuide", "TestEventfulHealthyNode", "TestCausesOf",
	"TestRetriedPull", "TestHangsWithNoRule", "TestManyPods", "TestBypassMoves", "TestHistoryExplains", "TestReportNeeds",
	"TestErrorsAndReadiness", "TestWhatReaders", "TestWhatIsKnown", "TestNewObserverForgets", "TestSwitchingModes", "TestCauseOf",
	"TestScaleLifecycles", "TestRecoveryRaises", "TestWhatTheKubeletReports", "TestWhatWasThere", "TestProbesSee",
	"TestImitatedK3s", "TestUpgrade", "TestArm64", "TestHealthyChurn", "TestParallelPulls", "TestSecretsThatErrors",
	"TestStepsCover", "TestSnapshotExplains", "TestStoppedAndDead", "TestVolumeWaits/resource", "TestStartHeldUp",
	"TestDrawnChains", "TestSecretsInLogs", "TestPlantedSecret", "TestHungSnapshotter", "TestPullOfAnImageVolume", "TestLostObserver", "TestSleepHooks",
}

func TestMain(m *testing.M) { os.Exit(lab.Main(m, longestFirst...)) }

SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c

PREFIX ?= /usr/local
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
ARCHES ?= amd64 arm64
DIST_FLAGS ?= -trimpath
PLUGIN_SYSTEMS ?= linux darwin windows
# Where the plugin's archives will be published, for the krew manifest.
RELEASE_URL ?= https://github.com/crilens/crilens/releases/download/$(VERSION)
# Which tests to run, as for go test -run.
RUN ?= .
# Node tests that take minutes, or need CRI-O, have targets of their own.
SKIP ?= ^TestLong|^TestGuest|^TestCRIO
export CRILENS_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/crilens/tools

GO_STATIC := CGO_ENABLED=0 go
# gRPC's page of traces brings in text/template, with which the linker drops no unused method.
GO_BUILD := $(GO_STATIC) build -tags grpcnotrace
# mawk would hold lines back until its input buffer is full.
TEST_LOG := awk $(if $(findstring mawk,$(realpath $(shell command -v awk))),-W interactive) -f tools/testlog.awk
NODE_TOOLS := kubernetes cni busybox containerd
# Only the node runs as root. Fetching and building stay with the user, whose caches they fill.
RUN_LAB := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CRILENS_LAB_CRIO,CRILENS_LAB_CRUN) env CRILENS_TOOLS="$(CRILENS_TOOLS)" CRILENS_LAB_PREBUILT=1 bin/lab/lab

.PHONY: build install dist lint test test-unit test-node test-observe test-swaps test-stacks test-service test-dead-mount test-healthy test-guest test-guest-short test-fsgroup test-reports test-csi-retry lab demo critest bench lab-programs clean

build:
	$(GO_BUILD) -ldflags '-X main.version=$(VERSION)' -o bin/crilens ./cmd/crilens

.PHONY: plugin bench-kubectl
plugin:
	$(GO_BUILD) -ldflags '-X main.version=$(VERSION)' -o bin/ ./cmd/kubectl-crilens

# After "make build", "sudo make install" works where root has no Go.
install: $(if $(and $(SUDO_USER),$(wildcard bin/crilens)),,build)
	install -D -m 755 bin/crilens $(DESTDIR)$(PREFIX)/bin/crilens

dist: build
	rm -rf dist
	for arch in $(ARCHES); do \
		GOOS=linux GOARCH=$$arch $(GO_BUILD) $(DIST_FLAGS) -ldflags '-s -w -X main.version=$(VERSION)' -o bin/$$arch/crilens ./cmd/crilens; \
		packaging/pack bin/$$arch/crilens $$arch '$(VERSION)' dist bin/crilens; \
	done
	for os in $(PLUGIN_SYSTEMS); do for arch in $(ARCHES); do \
		GOOS=$$os GOARCH=$$arch $(GO_BUILD) $(DIST_FLAGS) -ldflags '-s -w -X main.version=$(VERSION)' -o bin/$$arch/kubectl-crilens.$$os ./cmd/kubectl-crilens; \
		builds+=($$os/$$arch=bin/$$arch/kubectl-crilens.$$os); \
	done; done; packaging/pack-plugin '$(VERSION)' '$(RELEASE_URL)' dist "$${builds[@]}"
	cd dist && sha256sum crilens_* kubectl-crilens_* >SHA256SUMS

# The linter's cache holds the paths of the checkout that filled it, and misses nolint comments once that is gone.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache
lint:
	@linter=$$(tools/fetch golangci-lint)/golangci-lint; export CGO_ENABLED=0; status=0; \
	for module in . integration tools/image; do \
		echo "lint $$module"; \
		(cd $$module && go vet ./... && $$linter run ./...) || status=1; \
	done; \
	for os in $(filter-out linux,$(PLUGIN_SYSTEMS)); do \
		echo "compile the plugin for $$os"; \
		GOOS=$$os go build -o /dev/null ./cmd/kubectl-crilens || status=1; \
	done; \
	$(GO_BUILD) -o bin/lint/crilens ./cmd/crilens && symbols=$$(go tool nm bin/lint/crilens) || status=1; \
	if grep -qF SwaggerDoc <<<"$${symbols:-}"; then \
		echo "the linker keeps megabytes of unused methods: something in crilens looks them up by name, as text/template does"; status=1; \
	fi; exit $$status

test: test-unit test-node

test-unit:
	CGO_ENABLED=1 go test -race -run '$(RUN)' ./...
	$(GO_STATIC) -C tools/image test -run '$(RUN)' ./...

test-node:
	@if [ $$(id -u) = 0 ]; then tools/fetch $(NODE_TOOLS) containerd-1.6 nft qemu-user jaeger helm prometheus promtool crilens-55e7bdd crilens-42ae32c >/dev/null; fi
	$(GO_STATIC) -C integration test -count=1 -timeout 60m -v -run '$(RUN)' -skip '$(SKIP)' . | $(TEST_LOG)

# The tests of causes, in observe mode. Of a test with two forms, this runs the one that expects no proxy.
ONE_FORM := Copying|RuntimesDisk|ExhaustedNode|NodeThatIsShort|SnapshotExplains|InASnapshot|AtOnce|OfLimits|WhatHoldsUp
ONE_FORM := $(ONE_FORM)|EverydayFaults|DrawnChains|WhoseWaits|HasSaid|AndNRIPlugin|DriversAre|ParallelPulls|FinalizerHolds|KubeletReports|ObserverBlames
TWO_FORMS := WholeNode|Imitations|VolumeWaits|NoRule|DeadSandbox
test-observe:
	CRILENS_LAB_OBSERVE=1 $(MAKE) test-node RUN='$(ONE_FORM)|($(TWO_FORMS))/snapshot'

# Records each cause anew, with the proxy, in a snapshot and in observe mode. Read the diff of the answers before you commit.
.PHONY: recordings
recordings: export CRILENS_LAB_RECORD := $(CURDIR)/internal/output/recording/testdata
recordings:
	$(MAKE) test-node
	$(MAKE) test-observe
	$(GO_STATIC) test ./internal/output/recording -update

# The tests that are not about containerd alone, on the CRI-O in the directory CRILENS_LAB_CRIO. CRILENS_LAB_CRUN=1 takes its crun.
ON_CRIO := TestCRIO[^G]|TruthOfDrawnPods|PodLivesThrough|StaticPodGets|FaultsInForceAtOnce|TroubleOnTheWholeNode|StopIsJudged|StartHeldUpByThePodItself\z
ON_CRIO := $(ON_CRIO)|HungPreStop|SlowProbe|TestDeadlines|StalledPullAndItsQueue|PullsAreCutOnly|TestObserveMode|ObserverBlames
NOT_ON_CRIO := ./containerd|Deadlines/(CNI_plugin\z|DEL|StartContainer|RemoveContainer)|PullsAreCutOnly/(long_unpack|download_slot|sandbox_image)
.PHONY: test-crio test-crio-guest
test-crio:
	@for program in crio pinns conmon $(if $(CRILENS_LAB_CRUN),crun); do [ -x "$(CRILENS_LAB_CRIO)/$$program" ] || { \
		echo "test-crio needs $$program: set CRILENS_LAB_CRIO to the absolute path of a directory with crio 1.34, pinns and conmon"; exit 1; }; done
	$(MAKE) test-node RUN='$(ON_CRIO)' SKIP='$(NOT_ON_CRIO)'
	$(MAKE) critest

test-crio-guest:
	$(MAKE) test-node SKIP= RUN=TestCRIOGuest

test-swaps:
	$(MAKE) test-node SKIP= RUN=TestLongRapidSwaps

test-stacks:
	$(MAKE) test-node SKIP= RUN=TestLongLooks

# One node at a time, as the first of these is timed.
test-service:
	CRILENS_LAB_LONG=1 CRILENS_LAB_TESTS=1 $(MAKE) test-node SKIP= RUN='TestServiceOutlasts|TestLongInstall'

# The long form of one node test: 50 pods stuck on a dead mount for ten minutes.
test-dead-mount:
	CRILENS_LAB_LONG=1 $(MAKE) test-node RUN=TestManyPodsOnADeadMount

# An eventful but healthy node must get no warning. make test plays one seed.
SEEDS ?= 20
test-healthy:
	CRILENS_HEALTHY_SEEDS=$(SEEDS) $(MAKE) test-node RUN=TestEventfulHealthyNode

# Pods drawn from SEED, each with at most one fault, in one mode after another. make test plays the first 20 of seed 1,
# without snapshots.
PODS ?= 200
MODE ?= proxy|observe|snapshot
.PHONY: test-truth
test-truth:
	CRILENS_TRUTH_SEED='$(SEED)' CRILENS_TRUTH_PODS='$(PODS)' CRILENS_LAB_TESTS=1 $(MAKE) test-node RUN='TestTruthOfDrawnPods/($(MODE))'

# Chains of waits drawn from SEED, with the proxy and in observe mode. make test plays the first 8 of seed 1.
CHAINS ?= 50
.PHONY: test-chains
test-chains: export CRILENS_CHAINS := $(CHAINS)
test-chains: export CRILENS_CHAINS_SEED = $(SEED)
test-chains:
	$(MAKE) test-node RUN=TestDrawnChains
	CRILENS_LAB_OBSERVE=1 $(MAKE) test-node RUN=TestDrawnChains

# A virtual machine as users have it. Run it on a quiet machine.
test-guest:
	$(MAKE) test-node SKIP= RUN='^TestGuest|^TestLongGuest'

test-guest-short:
	$(MAKE) test-node SKIP= RUN='^TestGuest'

# Delays are planted in starts, and "starts --compare" must find each within a tenth. Run it on a quiet machine.
.PHONY: test-starts
test-starts:
	$(MAKE) test-node SKIP= RUN=TestLongPlantedDelays
	$(GO_STATIC) test -run '^$$' -bench Starts -benchtime 5x ./internal/output/history ./internal/cluster

test-fsgroup:
	$(MAKE) test-node SKIP= RUN=TestLongOwnership

test-reports:
	$(MAKE) test-node SKIP= RUN=TestLongPublicReports

# 100,000 slow pods, 200 kills during writes, a bad disk on a real node, and a full history against jq.
.PHONY: test-history
test-history:
	CRILENS_LAB_FULL_SCALE=1 $(GO_STATIC) test -count=1 -timeout 30m -v -run 'TestSlowLifecycles|TestKillsDuringWrites' ./internal/observer ./internal/output/history
	$(MAKE) test-node SKIP= RUN=TestLongHistory
	$(GO_STATIC) test -run '^$$' -bench HistoryAgainstJq -benchtime 5x ./cmd/crilens

test-csi-retry:
	$(MAKE) test-node SKIP= RUN=TestLongCSIHang

# One at a time, since they compare times and would disturb each other. SOAK=Soak leaves out the scripted runtime.
SOAK ?= Soak ScaleLifecycles ScaleHanging ScaleStuck ScaleObserver ScaleFrozen
SEED ?= 1
DURATION ?= 4m
.PHONY: soak fuzz vulncheck
soak:
	@tools/fetch $(NODE_TOOLS) jaeger >/dev/null
	@for test in $(SOAK); do \
		CI=true CRILENS_LAB_FULL_SCALE=1 CRILENS_SOAK_SEED='$(SEED)' CRILENS_SOAK_DURATION='$(DURATION)' $(GO_STATIC) -C integration \
			test -count=1 -timeout '$(DURATION)20m' -v -run "^Test$$test" . | $(TEST_LOG); \
	done

FUZZ_TIME ?= 10s
fuzz:
	@tools/fuzz '$(FUZZ_TIME)' '$(RUN)'

vulncheck:
	@tools/vulncheck

lab: lab-programs
	@$(RUN_LAB) shell $(LAB_FLAGS)

demo: lab-programs
	@$(RUN_LAB) demo

.PHONY: pictures
pictures: lab-programs
	@mkdir -p docs/pictures
	@$(RUN_LAB) pictures $(CURDIR)/docs/pictures

critest: lab-programs
	@tools/fetch critest >/dev/null
	@$(RUN_LAB) critest

bench: lab-programs
	@tools/fetch nginx >/dev/null
	@$(GO_STATIC) -C integration build -o ../bin/lab/ ./cmd/benchpeer
	@$(RUN_LAB) bench $(BENCH)

bench-kubectl: lab-programs
	@$(RUN_LAB) bench-kubectl

lab-programs:
	@tools/fetch $(NODE_TOOLS) $(if $(findstring jaeger,$(LAB_FLAGS)),jaeger) >/dev/null
	@echo "building crilens and the lab (a few minutes the first time)"
	@$(GO_BUILD) -o bin/lab/ ./cmd/crilens ./cmd/kubectl-crilens
	@$(GO_STATIC) -C integration build -o ../bin/lab/ ./cmd/lab ./cmd/labnode ./cmd/labdriver

clean:
	rm -rf bin dist

# The image for the Helm chart, as dist/crilens-image.tar. PUSH=1 also pushes it to IMAGE.
IMAGE ?= localhost:5000/crilens:$(VERSION)

.PHONY: image
image:
	for arch in $(ARCHES); do \
		GOOS=linux GOARCH=$$arch $(GO_BUILD) -trimpath -ldflags '-s -w -X main.version=$(VERSION)' -o dist/$$arch/crilens ./cmd/crilens; \
	done
	rm -rf dist/image
	$(GO_STATIC) -C tools/image run . -o $(CURDIR)/dist/image $(if $(PUSH),-push) $(IMAGE) $(ARCHES:%=$(CURDIR)/dist/%/crilens)
	tar -C dist/image -cf dist/crilens-image.tar .

# Observe mode without Helm. The version is GKE's so that the manifest has the quota that GKE needs, which limits nothing.
MANIFEST ?= deploy/observe/crilens.yaml

.PHONY: manifest
manifest:
	objects=$$("$$(tools/fetch helm)/helm" template crilens deploy/chart --namespace crilens --kube-version v1.30.0-gke.0 \
		--set mode=observe,image=registry.example.com/crilens:v1); \
	printf '%s\n' '# Generated from deploy/chart by "make manifest". Do not edit.' "$$(cat deploy/namespace.yaml)" "$$objects" >'$(MANIFEST)'

version: "2"

run:
  timeout: 20m
  allow-serial-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - wastedassign
  settings:
    # Each directory of internal/ may import its own packages, any library, and these. None leads back.
    depguard:
      rules:
        text:
          files: ["**/internal/text/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/text
        waitfor:
          files: ["**/internal/waitfor/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
        pod:
          files: ["**/internal/pod/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/pod
            - github.com/crilens/crilens/internal/waitfor
            - github.com/crilens/crilens/config
            - github.com/crilens/crilens/internal/text
        view:
          files: ["**/internal/view/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/view
            - github.com/crilens/crilens/internal/waitfor
            - github.com/crilens/crilens/internal/pod
            - github.com/crilens/crilens/internal/text
        diagnose:
          files: ["**/internal/diagnose/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/diagnose
            - github.com/crilens/crilens/internal/waitfor
            - github.com/crilens/crilens/internal/pod/step
            - github.com/crilens/crilens/internal/pod/evidence
            - github.com/crilens/crilens/internal/text
            - github.com/crilens/crilens/internal/view
        kube:
          files: ["**/internal/kube/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/kube
            - github.com/crilens/crilens/internal/view
            - github.com/crilens/crilens/internal/diagnose/errtable
            - github.com/crilens/crilens/internal/node/try
            - github.com/crilens/crilens/internal/pod/evidence
            - github.com/crilens/crilens/internal/text
        node:
          files: ["**/internal/node/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/node
            - github.com/crilens/crilens/internal/waitfor
            - github.com/crilens/crilens/internal/diagnose/errtable
            - github.com/crilens/crilens/config
            - github.com/crilens/crilens/systemd
            - github.com/crilens/crilens/internal/pod/step
            - github.com/crilens/crilens/internal/pod/evidence
            - github.com/crilens/crilens/internal/text
        decide:
          files: ["**/internal/decide/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/decide
            - github.com/crilens/crilens/config
            - github.com/crilens/crilens/internal/diagnose
            - github.com/crilens/crilens/internal/pod
            - github.com/crilens/crilens/internal/text
        output:
          files: ["**/internal/output/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/output
            - github.com/crilens/crilens/internal/waitfor
            - github.com/crilens/crilens/tracing
            - github.com/crilens/crilens/internal/decide
            - github.com/crilens/crilens/internal/diagnose
            - github.com/crilens/crilens/internal/kube
            - github.com/crilens/crilens/internal/node/try
            - github.com/crilens/crilens/internal/pod
            - github.com/crilens/crilens/internal/text
            - github.com/crilens/crilens/internal/view
        relay:
          files: ["**/internal/relay/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/relay
            - github.com/crilens/crilens/config
            - github.com/crilens/crilens/proxy
            - github.com/crilens/crilens/systemd
            - github.com/crilens/crilens/tracing
            - github.com/crilens/crilens/internal/node
            - github.com/crilens/crilens/internal/output/admin
            - github.com/crilens/crilens/internal/pod/step
            - github.com/crilens/crilens/internal/pod/traceid
            - github.com/crilens/crilens/internal/text
        observer:
          files: ["**/internal/observer/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/observer
            - github.com/crilens/crilens/config
            - github.com/crilens/crilens/tracing
            - github.com/crilens/crilens/internal/decide
            - github.com/crilens/crilens/internal/diagnose
            - github.com/crilens/crilens/internal/kube
            - github.com/crilens/crilens/internal/node
            - github.com/crilens/crilens/internal/output
            - github.com/crilens/crilens/internal/pod
            - github.com/crilens/crilens/internal/relay/feed
            - github.com/crilens/crilens/internal/text
            - github.com/crilens/crilens/internal/view
        install:
          files: ["**/internal/install/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/install
            - github.com/crilens/crilens/config
            - github.com/crilens/crilens/proxy
            - github.com/crilens/crilens/systemd
            - github.com/crilens/crilens/tracing
            - github.com/crilens/crilens/internal/diagnose
            - github.com/crilens/crilens/internal/kube
            - github.com/crilens/crilens/internal/node
            - github.com/crilens/crilens/internal/observer
            - github.com/crilens/crilens/internal/output
            - github.com/crilens/crilens/internal/pod
            - github.com/crilens/crilens/internal/relay/control
            - github.com/crilens/crilens/internal/text
            - github.com/crilens/crilens/internal/view
        cluster:
          files: ["**/internal/cluster/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/crilens/crilens, desc: not in this directory's list}]
          allow:
            - github.com/crilens/crilens/internal/cluster
            - github.com/crilens/crilens/internal/output/starts
            - github.com/crilens/crilens/internal/waitfor
            - github.com/crilens/crilens/internal/node/try
            - github.com/crilens/crilens/internal/diagnose
            - github.com/crilens/crilens/internal/kube
            - github.com/crilens/crilens/internal/pod/step
            - github.com/crilens/crilens/internal/pod/evidence
            - github.com/crilens/crilens/internal/text
            - github.com/crilens/crilens/internal/view
    errorlint:
      errorf: false # %v is the way to keep a cause out of the API
    misspell:
      ignore-rules: [cancelled, cancelling]
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      checks: [all, -QF*, -ST1000, -ST1020, -ST1021, -ST1022]
  exclusions:
    presets:
      - std-error-handling # Close, Flush, printing, removing

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

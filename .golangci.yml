version: "2"

run:
  timeout: 20m
  allow-serial-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - wastedassign
  settings:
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

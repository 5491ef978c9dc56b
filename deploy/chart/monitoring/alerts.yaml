# These rules expect the job label "crilens" and a node label on each target.
groups:
  - name: crilens-pods
    rules:
      - alert: CrilensPodsStuck
        expr: |
          sum without (step) (crilens_stuck_pods{
            cause!~"hook-hung|init-running|finalizer|pull-slow|pull-queued|volume-ownership",
            cause!~"network-not-ready|pull-failed|container-config-error|crash-loop|sigterm-ignored"
          }) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cause }} holds up {{ $value }} pod(s) on {{ $labels.node }}"
          runbook_url: "https://github.com/crilens/crilens/blob/main/docs/causes.md#{{ $labels.cause }}"

      # These are the workload's own matters, or are still moving.
      - alert: CrilensPodsSlow
        expr: |
          sum without (step) (crilens_stuck_pods{
            cause=~"hook-hung|init-running|finalizer|pull-slow|pull-queued|volume-ownership"
          }) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.cause }} holds up {{ $value }} pod(s) on {{ $labels.node }}"
          runbook_url: "https://github.com/crilens/crilens/blob/main/docs/causes.md#{{ $labels.cause }}"

      - alert: CrilensNodeStalled
        expr: |
          sum without (step) (crilens_stuck_pods{
            cause=~"cni-hung|oci-runtime-hung|mount-blocked|disk-saturated|runtime-down|runtime-stalled|kubelet-stalled"
          }) >= 3
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.cause }} holds up {{ $value }} pods on {{ $labels.node }}"
          runbook_url: "https://github.com/crilens/crilens/blob/main/docs/causes.md#{{ $labels.cause }}"

      # The kubelet gives a call up after two minutes and makes another, so the age rises and falls.
      - alert: CrilensRuntimeNotAnswering
        expr: |
          max without (method) (max_over_time(crilens_oldest_call_age_seconds{
            method=~"Status|ListPodSandbox|ListContainers|StreamPodSandboxes|StreamContainers"
          }[3m])) > 60
        labels:
          severity: critical
        annotations:
          summary: "The container runtime on {{ $labels.node }} has left the kubelet's polls unanswered for over a minute"
          runbook_url: https://github.com/crilens/crilens/blob/main/docs/causes.md#runtime-stalled

  - name: crilens-health
    rules:
      # A series begins at its first cut, in which increase() alone sees nothing.
      - alert: CrilensCallsCut
        expr: |
          increase(crilens_calls_cut_total{report_only="false"}[15m]) > 0
          or (crilens_calls_cut_total{report_only="false"} unless crilens_calls_cut_total offset 15m)
        labels:
          severity: info
        annotations:
          summary: "crilens has cut {{ $labels.step }} on {{ $labels.node }}"
          runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

      - alert: CrilensBypassed
        expr: crilens_kubelet_connected == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The kubelet on {{ $labels.node }} is not coming through crilens"
          runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

      - alert: CrilensDown
        expr: up{job="crilens"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "crilens on {{ $labels.node }} cannot be scraped"
          runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

      - alert: CrilensObserverRestarting
        expr: increase(crilens_observer_restarts_total[30m]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "The observer of crilens on {{ $labels.node }} keeps being replaced"
          runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

      - alert: CrilensDropping
        expr: increase(crilens_dropped_total[10m]) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "crilens on {{ $labels.node }} keeps dropping {{ $labels.kind }}"
          runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

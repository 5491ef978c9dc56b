# These rules expect the job label "crilens" and a node label on each target.
groups:
  - name: crilens-pods
    rules:
      - alert: CrilensPodsStuck
        expr: |
          sum without (step) (crilens_stuck_pods{
            cause!~"hook-hung|init-running|finalizer|pull-slow|pull-queued|volume-ownership|limit-too-low",
            cause!~"network-not-ready|pull-failed|container-config-error|container-failed|crash-loop|hook-failed|sigterm-ignored|draining"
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
            cause=~"hook-hung|init-running|finalizer|pull-slow|pull-queued|volume-ownership|limit-too-low"
          }) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.cause }} holds up {{ $value }} pod(s) on {{ $labels.node }}"
          runbook_url: "https://github.com/crilens/crilens/blob/main/docs/causes.md#{{ $labels.cause }}"

      # The metric is the Node's condition RuntimeStalled. After a reload it is missing until the cause is proven again.
      - alert: CrilensNodeStalled
        expr: last_over_time(crilens_node_stalled[2m]) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.cause }} keeps new pods from starting on {{ $labels.node }}"
          runbook_url: "https://github.com/crilens/crilens/blob/main/docs/causes.md#{{ $labels.cause }}"

      # The kubelet gives a call up after two minutes and makes another, so the age rises and falls. Observe mode sees none
      # of its calls, and goes by crilens's own.
      - alert: CrilensRuntimeNotAnswering
        expr: |
          max without (method) (max_over_time(crilens_oldest_call_age_seconds{
            method=~"Status|ListPodSandbox|ListContainers|StreamPodSandboxes|StreamContainers"
          }[3m])) > 60
          or max without (cause) (crilens_node_stalled{cause="runtime-stalled"} == 1 and crilens_node_stalled offset 1m == 1)
        labels:
          severity: critical
        annotations:
          summary: "The container runtime on {{ $labels.node }} has not answered for over a minute"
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

      # In observe mode no relay counts the restarts, and a reload keeps the process.
      - alert: CrilensObserverRestarting
        expr: |
          increase(crilens_observer_restarts_total[30m]) > 2.5
          or changes(process_start_time_seconds{job="crilens"}[30m]) > 2.5 unless last_over_time(crilens_kubelet_connected[30m])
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

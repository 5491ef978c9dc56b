# Run with: promtool test rules deploy/alerts_test.yaml
rule_files: [chart/monitoring/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: a hung CNI plugin warns, pages once it stalls the node, and clears
    interval: 1m
    input_series:
      - series: 'crilens_stuck_pods{node="n1", step="RunPodSandbox", cause="cni-hung"}'
        values: 0 1 1 1 2x7 0
      - series: 'crilens_stuck_pods{node="n1", step="StopPodSandbox", cause="cni-hung"}'
        values: 0 0 0 0 1x7 0
      - series: 'crilens_node_stalled{node="n1", cause="cni-hung"}'
        values: _ _ _ _ 1x7 0
    alert_rule_test:
      - {eval_time: 1m30s, alertname: CrilensPodsStuck, exp_alerts: []}
      - eval_time: 2m
        alertname: CrilensPodsStuck
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, cause: cni-hung}
            exp_annotations:
              summary: cni-hung holds up 1 pod(s) on n1
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/causes.md#cni-hung
      - {eval_time: 8m, alertname: CrilensNodeStalled, exp_alerts: []}
      - eval_time: 9m
        alertname: CrilensNodeStalled
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, cause: cni-hung}
            exp_annotations:
              summary: cni-hung keeps new pods from starting on n1
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/causes.md#cni-hung
      - {eval_time: 12m, alertname: CrilensPodsStuck, exp_alerts: []}
      - {eval_time: 12m, alertname: CrilensNodeStalled, exp_alerts: []}

  - name: the page goes by the node's verdict and not by a count of pods, and outlasts a reload
    interval: 30s
    input_series:
      - series: 'crilens_stuck_pods{node="n1", step="PullImage", cause="pull-stalled"}'
        values: 1x20
      - series: 'crilens_stuck_pods{node="n1", step="PullQueue", cause="pull-queued"}'
        values: 3x20
      - series: 'crilens_node_stalled{node="n1", cause="pull-queued"}'
        values: 1x4 stale _ 1x6 stale
      - series: 'crilens_stuck_pods{node="n2", step="RunPodSandbox", cause="cni-hung"}'
        values: 3x20
    alert_rule_test:
      - eval_time: 5m
        alertname: CrilensNodeStalled
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, cause: pull-queued}
            exp_annotations:
              summary: pull-queued keeps new pods from starting on n1
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/causes.md#pull-queued
      - {eval_time: 9m, alertname: CrilensNodeStalled, exp_alerts: []}

  - name: in observe mode a silent runtime and a restarting observer are reported too, and a proxy's reloads are not
    interval: 1m
    input_series:
      - series: 'crilens_node_stalled{node="n1", cause="runtime-stalled"}'
        values: _ 1 1 1 0
      - series: 'process_start_time_seconds{job="crilens", node="n1"}'
        values: 100 100 200 300 400
      - series: 'process_start_time_seconds{job="crilens", node="n2"}'
        values: 100 100 200 300 400
      - series: 'crilens_kubelet_connected{job="crilens", node="n2"}'
        values: 1 1 1 1 stale
    alert_rule_test:
      - {eval_time: 1m30s, alertname: CrilensRuntimeNotAnswering, exp_alerts: []}
      - eval_time: 2m
        alertname: CrilensRuntimeNotAnswering
        exp_alerts:
          - exp_labels: {severity: critical, node: n1}
            exp_annotations:
              summary: The container runtime on n1 has not answered for over a minute
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/causes.md#runtime-stalled
      - {eval_time: 4m, alertname: CrilensRuntimeNotAnswering, exp_alerts: []}
      - {eval_time: 3m, alertname: CrilensObserverRestarting, exp_alerts: []}
      - eval_time: 4m
        alertname: CrilensObserverRestarting
        exp_alerts:
          - exp_labels: {severity: warning, job: crilens, node: n1}
            exp_annotations:
              summary: The observer of crilens on n1 keeps being replaced
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

  - name: a workload's own hook never pages, and what the kubelet reports is left to it
    interval: 1m
    input_series:
      - series: 'crilens_stuck_pods{node="n1", step="PostStartHook", cause="hook-hung"}'
        values: 5x20
      - series: 'crilens_stuck_pods{node="n1", step="KubeletWait", cause="crash-loop"}'
        values: 5x20
      - series: 'crilens_stuck_pods{node="n1", step="RunPodSandbox", cause="limit-too-low"}'
        values: 0x10 1x10
    alert_rule_test:
      - {eval_time: 20m, alertname: CrilensPodsStuck, exp_alerts: []}
      - {eval_time: 20m, alertname: CrilensNodeStalled, exp_alerts: []}
      - {eval_time: 14m, alertname: CrilensPodsSlow, exp_alerts: []}
      - eval_time: 15m
        alertname: CrilensPodsSlow
        exp_alerts:
          - exp_labels: {severity: info, node: n1, cause: hook-hung}
            exp_annotations:
              summary: hook-hung holds up 5 pod(s) on n1
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/causes.md#hook-hung

  - name: polls that hang keep the alert up between the kubelet's attempts; a long pull does not raise it
    interval: 1m
    input_series:
      - series: 'crilens_oldest_call_age_seconds{node="n1", method="ListPodSandbox"}'
        values: 0 30 90 30 90 0x5
      - series: 'crilens_oldest_call_age_seconds{node="n1", method="PullImage"}'
        values: 600+60x10
    alert_rule_test:
      - {eval_time: 1m, alertname: CrilensRuntimeNotAnswering, exp_alerts: []}
      - eval_time: 3m
        alertname: CrilensRuntimeNotAnswering
        exp_alerts:
          - exp_labels: {severity: critical, node: n1}
            exp_annotations:
              summary: The container runtime on n1 has not answered for over a minute
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/causes.md#runtime-stalled
      - {eval_time: 9m, alertname: CrilensRuntimeNotAnswering, exp_alerts: []}

  - name: the first cut counts as much as a later one, and reportOnly not at all
    interval: 1m
    input_series:
      - series: 'crilens_calls_cut_total{node="n1", step="PullImage", report_only="false"}'
        values: _ 1x19 2x5
      - series: 'crilens_calls_cut_total{node="n1", step="PullImage", report_only="true"}'
        values: 1+1x25
    alert_rule_test:
      - eval_time: 2m
        alertname: CrilensCallsCut
        exp_alerts:
          - exp_labels: {severity: info, node: n1, step: PullImage, report_only: "false"}
            exp_annotations:
              summary: crilens has cut PullImage on n1
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts
      - {eval_time: 18m, alertname: CrilensCallsCut, exp_alerts: []}
      - eval_time: 22m
        alertname: CrilensCallsCut
        exp_alerts:
          - exp_labels: {severity: info, node: n1, step: PullImage, report_only: "false"}
            exp_annotations:
              summary: crilens has cut PullImage on n1
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

  - name: crilens is bypassed on one node and down on another
    interval: 1m
    input_series:
      - series: 'crilens_kubelet_connected{node="n1"}'
        values: 1 0x12
      - series: 'up{job="crilens", node="n2"}'
        values: 1 0x12
      - series: 'up{job="other", node="n3"}'
        values: 0x12
    alert_rule_test:
      - {eval_time: 10m, alertname: CrilensBypassed, exp_alerts: []}
      - eval_time: 11m
        alertname: CrilensBypassed
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: The kubelet on n1 is not coming through crilens
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts
      - {eval_time: 10m, alertname: CrilensDown, exp_alerts: []}
      - eval_time: 11m
        alertname: CrilensDown
        exp_alerts:
          - exp_labels: {severity: warning, job: crilens, node: n2}
            exp_annotations:
              summary: crilens on n2 cannot be scraped
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

  - name: one restart or one burst of drops is no alert; a run of them is
    interval: 1m
    input_series:
      - series: 'crilens_observer_restarts_total{node="n1"}'
        values: 0x30 1x5 2+1x10
      - series: 'crilens_dropped_total{node="n1", kind="spans"}'
        values: 0 9x29 10+1x20
    alert_rule_test:
      - {eval_time: 35m, alertname: CrilensObserverRestarting, exp_alerts: []}
      - eval_time: 40m
        alertname: CrilensObserverRestarting
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: The observer of crilens on n1 keeps being replaced
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts
      - {eval_time: 17m, alertname: CrilensDropping, exp_alerts: []}
      - eval_time: 47m
        alertname: CrilensDropping
        exp_alerts:
          - exp_labels: {severity: info, node: n1, kind: spans}
            exp_annotations:
              summary: crilens on n1 keeps dropping spans
              runbook_url: https://github.com/crilens/crilens/blob/main/docs/observability.md#alerts

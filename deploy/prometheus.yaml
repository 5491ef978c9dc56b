# A scrape job for a Prometheus that runs in the cluster without the operator. Its service account must be able to list
# and watch nodes, and crilens needs metricsAddress: ":9464". The selector is the chart's nodeSelector; without one,
# as in observe mode, leave it out.
scrape_configs:
  - job_name: crilens
    kubernetes_sd_configs:
      - role: node
        selectors:
          - {role: node, label: crilens=enabled}
    relabel_configs:
      - source_labels: [__address__]
        regex: (.+):\d+
        replacement: $1:9464
        target_label: __address__
      - source_labels: [__meta_kubernetes_node_name]
        target_label: node

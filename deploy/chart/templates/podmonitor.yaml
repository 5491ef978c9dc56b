{{- if and .Values.podMonitor.enabled (not .Values.uninstall) }}
{{- if regexMatch "^($|127\\.|localhost:|\\[::1\\])" (.Values.config.metricsAddress | default "") }}
{{- fail "podMonitor needs a config.metricsAddress that Prometheus can reach, such as \":9464\"" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "crilens.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "crilens.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: crilens}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # The metrics are the node's. This pod's name would start new series at each upgrade, and pass for the stuck pod's.
        - {action: labeldrop, regex: pod|container|namespace}
{{- end }}

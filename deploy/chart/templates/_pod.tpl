{{/*
The user's affinity, kept off nodes that have no machine behind them: Fargate, virtual-kubelet (as on AKS) and OKE's
virtual nodes. A node needs to match only one term, so each term gets the rules. An empty term matches no node, and stays so.
*/}}
{{- define "crilens.affinity" -}}
{{- $rules := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet"))
  (dict "key" "node-role.kubernetes.io/virtual-node" "operator" "DoesNotExist") }}
{{- $affinity := .Values.affinity | default dict | deepCopy }}
{{- $node := $affinity.nodeAffinity | default dict }}
{{- $terms := ($node.requiredDuringSchedulingIgnoredDuringExecution | default dict).nodeSelectorTerms }}
{{- range $terms }}
{{- if or .matchExpressions .matchFields }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $rules) }}
{{- end }}
{{- end }}
{{- $terms = $terms | default (list (dict "matchExpressions" $rules)) }}
{{- $_ := set $node "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $node | toYaml }}
{{- end }}

{{/* The user's resources, with a request for CPU and for memory where they have none. */}}
{{- define "crilens.resources" -}}
{{- $measured := ternary (dict "cpu" "10m" "memory" "64Mi") (dict "cpu" "15m" "memory" "96Mi") (eq (.Values.mode | default "proxy") "observe") }}
{{- $resources := .Values.resources | default dict | deepCopy }}
{{- $requests := $resources.requests | default dict }}
{{- range $name, $least := dict "cpu" "1m" "memory" "32Mi" }}
{{- if not (hasKey $requests $name) }}
{{- /* The measured figure could be above the user's limit, which the API server refuses. */}}
{{- $_ := set $requests $name (ternary $least (get $measured $name) (hasKey ($resources.limits | default dict) $name)) }}
{{- end }}
{{- end }}
{{- set $resources "requests" $requests | toJson }}
{{- end }}

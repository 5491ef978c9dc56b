{{- define "crilens.selector" -}}
app.kubernetes.io/name: crilens
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and further labels. */}}
{{- define "crilens.metadata" -}}
{{- $root := index . 0 -}}
name: {{ $root.Release.Name | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "crilens.selector" $root | fromYaml) (index . 1) | toYaml | nindent 2 }}
{{- end }}

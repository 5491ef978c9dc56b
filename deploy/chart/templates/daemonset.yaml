{{- /* A release that was made before there was a mode has none among its values. */}}
{{- $observeMode := eq (.Values.mode | default "proxy") "observe" }}
{{- $observes := and $observeMode (not .Values.uninstall) }}
{{- if not (or .Values.nodeSelector $observeMode) }}
{{- fail "set nodeSelector, for example with --set nodeSelector.crilens=enabled: the first install restarts the kubelet of every selected node at once. --set mode=observe needs none, and restarts nothing" }}
{{- end }}
{{- $enforces := .Values.config.enforce }}
{{- range .Values.config.overrides }}{{ $enforces = or $enforces .enforce }}{{ end }}
{{- if and $observes $enforces }}
{{- fail "in observe mode crilens is not in the kubelet's path, and can cut no call: remove enforce from config, or use mode proxy" }}
{{- end }}
{{- $metricsPort := .Values.config.metricsAddress | default "" | splitList ":" | last | int }}
{{- if eq $metricsPort (int .Values.readinessPort) }}
{{- fail "readinessPort and config.metricsAddress need different ports" }}
{{- end }}
{{- range .Values.env }}
{{- if regexMatch "^CRILENS_(JOIN_HOST|HOST_ROOT|CONFIG|AGENT_CONFIG|ADMIN_SOCKET|STATE_DIR)$" .name }}
{{- fail (printf "remove %s from env: the chart sets it" .name) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "crilens.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "crilens.selector" . | nindent 6 }}
  minReadySeconds: {{ .Values.minReadySeconds | int }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (include "crilens.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 8 }}
      affinity:
        {{- include "crilens.affinity" . | nindent 8 }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      # To find the kubelet, and the node's files behind PID 1.
      hostPID: true
      # So that the pod starts, and can be asked, while the CNI plugin hangs.
      hostNetwork: true
      {{- if .Values.scc }}
      serviceAccountName: {{ .Release.Name | quote }}
      {{- end }}
      automountServiceAccountToken: false
      # A Service named crilens would add CRILENS_* variables.
      enableServiceLinks: false
      # An install that is under way is finished, or rolled back, first.
      terminationGracePeriodSeconds: 300
      containers:
        - name: crilens
          image: {{ required "set image to the one that \"make image\" pushed, as REGISTRY/NAME:TAG" .Values.image | quote }}
          args:
            - agent
            - --readiness-address=127.0.0.1:{{ .Values.readinessPort | int }}
            {{- with .Values.prefix }}
            - --prefix={{ . }}
            {{- end }}
            {{- if .Values.uninstall }}
            - --uninstall
            {{- end }}
            {{- if $observeMode }}
            - --mode=observe
            {{- end }}
            {{- if $observes }}
          # All that the observer writes goes here, except the history and the checkpoint, which outlast the pod. From
          # the node's namespaces, /proc/self/cwd is the way to this volume.
          workingDir: /run/crilens
          volumeMounts:
            - {name: state, mountPath: /run/crilens}
            {{- end }}
          env:
            {{- if $observes }}
            - {name: CRILENS_JOIN_HOST, value: "true"}
            - {name: CRILENS_CONFIG, value: /proc/self/cwd/config.yaml}
            - {name: CRILENS_ADMIN_SOCKET, value: /proc/self/cwd/run/admin.sock}
            - {name: CRILENS_STATE_DIR, value: /run/crilens.state}
            {{- else }}
            - name: CRILENS_HOST_ROOT
              value: /proc/1/root
            {{- end }}
            {{- /* A ConfigMap would reach any pod that restarts, ahead of the rolling update. "$$" is a literal "$". */}}
            - name: CRILENS_AGENT_CONFIG
              value: {{ toYaml .Values.config | replace "$" "$$" | quote }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- if $metricsPort }}
          # The pod has the node's address, so it serves as the scrape target also for the node's service.
          ports:
            - name: metrics
              containerPort: {{ $metricsPort }}
          {{- end }}
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              port: {{ .Values.readinessPort | int }}
              path: /ready
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ include "crilens.resources" . }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [DAC_OVERRIDE, SYS_CHROOT, SYS_PTRACE{{ if $observes }}, SYS_ADMIN, SYSLOG{{ end }}]
            seccompProfile: {type: RuntimeDefault}
            # The runtime's AppArmor profile and SELinux type both forbid looking at the node's processes.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
      {{- if $observes }}
      volumes:
        - {name: state, emptyDir: {}}
      {{- end }}

# Generated from deploy/chart by "make manifest". Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: crilens
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: crilens/templates/resourcequota.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: "crilens"
  namespace: "crilens"
  labels:
    app.kubernetes.io/instance: crilens
    app.kubernetes.io/name: crilens
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical"]}

---
# Source: crilens/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "crilens"
  namespace: "crilens"
  labels:
    app.kubernetes.io/instance: crilens
    app.kubernetes.io/name: crilens
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: crilens
      app.kubernetes.io/instance: "crilens"
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: crilens
        app.kubernetes.io/name: crilens
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
              - key: node-role.kubernetes.io/virtual-node
                operator: DoesNotExist
      tolerations: [{"operator":"Exists"}]
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      # To find the kubelet, and the node's files behind PID 1.
      hostPID: true
      # So that the pod starts, and can be asked, while the CNI plugin hangs.
      hostNetwork: true
      automountServiceAccountToken: false
      # A Service named crilens would add CRILENS_* variables.
      enableServiceLinks: false
      # An install that is under way is finished, or rolled back, first.
      terminationGracePeriodSeconds: 300
      containers:
        - name: crilens
          image: "registry.example.com/crilens:v1"
          args:
            - agent
            - --readiness-address=127.0.0.1:9465
            - --mode=observe
          # All that the observer writes goes here, except the history and the checkpoint, which outlast the pod. From
          # the node's namespaces, /proc/self/cwd is the way to this volume.
          workingDir: /run/crilens
          volumeMounts:
            - {name: state, mountPath: /run/crilens}
          env:
            - {name: CRILENS_JOIN_HOST, value: "true"}
            - {name: CRILENS_CONFIG, value: /proc/self/cwd/config.yaml}
            - {name: CRILENS_ADMIN_SOCKET, value: /proc/self/cwd/run/admin.sock}
            - {name: CRILENS_STATE_DIR, value: /run/crilens.state}
            - name: CRILENS_AGENT_CONFIG
              value: "{}"
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              port: 9465
              path: /ready
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {"requests":{"cpu":"10m","memory":"64Mi"}}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [DAC_OVERRIDE, SYS_CHROOT, SYS_PTRACE, SYS_ADMIN, SYSLOG]
            seccompProfile: {type: RuntimeDefault}
            # The runtime's AppArmor profile and SELinux type both forbid looking at the node's processes.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
      volumes:
        - {name: state, emptyDir: {}}

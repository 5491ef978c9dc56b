apiVersion: v1
kind: Namespace
metadata:
  name: crilens
  labels:
    pod-security.kubernetes.io/enforce: privileged

apiVersion: v2
name: crilens
description: Puts crilens, which explains stuck pods, between the kubelet and the container runtime of chosen nodes
type: application
version: 0.1.0
# The pod's appArmorProfile field is from 1.30.
kubeVersion: ">=1.30.0-0"
home: https://github.com/crilens/crilens

# Installs crilens in observe mode without Helm: kubectl apply -k deploy/observe
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crilens.yaml
images:
  # Set newName and newTag to the image that "make image" pushed.
  - name: registry.example.com/crilens
    newName: registry.example.com/crilens
    newTag: v1

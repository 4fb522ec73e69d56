# For Kubernetes before 1.29: makes the sidecar an ordinary container. It goes last.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: ingress-nginx-controller}
    patch: |-
      - {op: test, path: /spec/template/spec/initContainers/1/name, value: endpointsync}
      - {op: remove, path: /spec/template/spec/initContainers/1/restartPolicy}
      - {op: move, from: /spec/template/spec/initContainers/1, path: /spec/template/spec/containers/-}

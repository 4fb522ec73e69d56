# For Kubernetes before 1.29: makes the sidecar an ordinary container. It goes last.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../endpointsync/find]
patches:
  - target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
    patch: |-
      - {op: test, path: /spec/template/spec/initContainers/1/name, value: endpointsync}
      - {op: remove, path: /spec/template/spec/initContainers/1/restartPolicy}
      - {op: move, from: /spec/template/spec/initContainers/1, path: /spec/template/spec/containers/-}

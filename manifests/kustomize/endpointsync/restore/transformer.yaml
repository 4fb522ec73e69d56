apiVersion: builtin
kind: PatchTransformer
metadata: {name: restore-containers}
target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
patch: |-
  - {op: move, from: /savedContainers, path: /spec/template/spec/containers}

# Adds our containers, and gives them the controller's user.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: add-containers}
target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
path: deployment.yaml
---
# That patch has moved the containers that it names to the front. A copy of an absent field is null.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: read-user}
target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
patch: |-
  - {op: test, path: /spec/template/spec/containers/0/name, value: controller}
  - {op: test, path: /spec/template/spec/initContainers/0/name, value: endpointsync-install}
  - {op: test, path: /spec/template/spec/initContainers/1/name, value: endpointsync}
  - {op: copy, from: /spec/template/spec/containers/0/securityContext/runAsUser, path: /metadata/annotations/endpointsync-user}
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: follow-any-user-but-root}
target: {kind: Deployment|DaemonSet, annotationSelector: "endpointsync=target, endpointsync-user!=0"}
patch: |-
  - {op: copy, from: /spec/template/spec/containers/0/securityContext/runAsUser, path: /spec/template/spec/initContainers/0/securityContext/runAsUser}
  - {op: copy, from: /spec/template/spec/containers/0/securityContext/runAsUser, path: /spec/template/spec/initContainers/1/securityContext/runAsUser}
  - {op: copy, from: /spec/template/spec/containers/0/securityContext/runAsGroup, path: /spec/template/spec/initContainers/0/securityContext/runAsGroup}
  - {op: copy, from: /spec/template/spec/containers/0/securityContext/runAsGroup, path: /spec/template/spec/initContainers/1/securityContext/runAsGroup}
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: tidy-up}
target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
patch: |-
  - {op: remove, path: /metadata/annotations/endpointsync-user}

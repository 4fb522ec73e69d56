# Fails the build unless a controller and a ConfigMap were found.
#
# A patch that matches nothing is no error, but a replica count for an unknown name is one, and
# Kustomize remembers every name that a resource has had. So what was found gets a name for a moment.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: rename}
target: {kind: Deployment|DaemonSet|ConfigMap, annotationSelector: endpointsync=target}
patch: |-
  - {op: copy, from: /metadata/name, path: /metadata/annotations/endpointsync-name}
  - {op: replace, path: /metadata/name, value: of-ingress-nginx-or-annotated-endpointsync-target}
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: rename-back}
target: {kind: Deployment|DaemonSet|ConfigMap, annotationSelector: endpointsync=target}
patch: |-
  - {op: move, from: /metadata/annotations/endpointsync-name, path: /metadata/name}
---
apiVersion: builtin
kind: ReplicaCountTransformer
metadata: {name: require-a-controller}
replica: {name: of-ingress-nginx-or-annotated-endpointsync-target}
fieldSpecs: [{kind: Deployment, path: nothing}, {kind: DaemonSet, path: nothing}]
---
apiVersion: builtin
kind: ReplicaCountTransformer
metadata: {name: require-a-configmap}
replica: {name: of-ingress-nginx-or-annotated-endpointsync-target}
fieldSpecs: [{kind: ConfigMap, path: nothing}]

# Runs the pod on the node's network. Port 10271 on the node's loopback must be free.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../endpointsync/find]
patches:
  - target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
    patch: |-
      - {op: add, path: /spec/template/spec/hostNetwork, value: true}
      - {op: add, path: /spec/template/spec/dnsPolicy, value: ClusterFirstWithHostNet}

# Covers TCP and UDP services. It appends to stream-snippet, and goes before plain-sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../endpointsync/save]
resources: [words.yaml]
transformers: [../endpointsync/restore, snippet.yaml]
patches:
  - target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: ingress-nginx-controller
      spec:
        template:
          spec:
            initContainers:
              - name: endpointsync-install
                env: [{name: ENDPOINTSYNC_STREAM_PORT, value: "10272"}]
              - name: endpointsync
                env: [{name: ENDPOINTSYNC_STREAM_PORT, value: "10272"}]

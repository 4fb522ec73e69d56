# Covers TCP and UDP services. It sets stream-snippet, and goes before plain-sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ConfigMap, name: ingress-nginx-controller}
    patch: |-
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: ingress-nginx-controller
      data:
        stream-snippet: |
          include /etc/nginx/lua/cjson/stream*.conf;
  - target: {kind: Deployment, name: ingress-nginx-controller}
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

# Keeps a pod of the Guaranteed QoS class in it. It goes before plain-sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../endpointsync/save]
transformers: [../endpointsync/restore]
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
                resources:
                  requests: {cpu: 500m, memory: 128Mi}
                  limits: {cpu: 500m, memory: 128Mi}
              - name: endpointsync
                resources:
                  requests: {cpu: 500m, memory: 256Mi}
                  limits: {cpu: 500m, memory: 256Mi}

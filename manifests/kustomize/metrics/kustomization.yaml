# Opens /metrics on the pod's address. It goes before plain-sidecar.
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
              - name: endpointsync-install # named so that it stays first
              - name: endpointsync
                env:
                  - name: POD_IP
                    valueFrom: {fieldRef: {fieldPath: status.podIP}}
                  - name: ENDPOINTSYNC_HEALTH_ADDR
                    value: "[$(POD_IP)]:10271"
                ports: [{name: endpointsync, containerPort: 10271}]

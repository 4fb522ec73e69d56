# For a controller that runs the chroot image: moves its mount under /chroot.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: ingress-nginx-controller}
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: ingress-nginx-controller
      spec:
        template:
          spec:
            containers:
              - name: controller
                volumeMounts:
                  - {mountPath: /etc/nginx/lua/cjson, $patch: delete}
                  - {mountPath: /chroot/etc/nginx/lua/cjson, name: endpointsync, readOnly: true}

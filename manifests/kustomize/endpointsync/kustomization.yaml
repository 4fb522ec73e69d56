# Adds a native sidecar to ingress-nginx's static manifests. The other components go after this one.
# It sets http-snippet. If you have one, set it in a patch of your own, with this line in it.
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
        http-snippet: |
          include /etc/nginx/lua/cjson/http*.conf;
  - target: {kind: Deployment, name: ingress-nginx-controller}
    path: deployment.yaml

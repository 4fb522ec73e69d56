# Part of the other components. It marks the controller's Deployment or DaemonSet and its ConfigMap
# with the annotation that they select by. Where it finds neither name nor labels, set that yourself.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: mark.yaml
    target: {kind: Deployment|DaemonSet|ConfigMap, name: ingress-nginx-controller}
  - path: mark.yaml
    target:
      kind: Deployment|DaemonSet
      labelSelector: app.kubernetes.io/component=controller, app.kubernetes.io/name in (ingress-nginx, rke2-ingress-nginx)
  - path: mark.yaml
    target:
      kind: ConfigMap
      name: .*-controller # those for TCP, UDP and headers have the same labels
      labelSelector: app.kubernetes.io/component=controller, app.kubernetes.io/name in (ingress-nginx, rke2-ingress-nginx)

# Part of the other components. Any merge patch on a pod drops all but one of the ports that share
# a number, as http and https do behind an AWS load balancer. This keeps a copy for ../restore.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../find]
patches:
  - target: {kind: Deployment|DaemonSet, annotationSelector: endpointsync=target}
    patch: |-
      - {op: copy, from: /spec/template/spec/containers, path: /savedContainers}

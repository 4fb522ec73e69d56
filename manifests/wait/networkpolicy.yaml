# Lets hooks, and the replicas themselves, through the chart's NetworkPolicy to /wait.
#
# Apply this ONLY where a policy already selects the controller's pods, as it does with
# controller.networkPolicy.enabled. As the only policy, it would block all other traffic to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: endpointsync-wait
spec:
  podSelector:
    matchLabels: &replicas
      app.kubernetes.io/name: ingress-nginx # or the chart's alias
      app.kubernetes.io/instance: ingress-nginx # the Helm release
      app.kubernetes.io/component: controller
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: # each replica asks the others
            matchLabels: *replicas
        - namespaceSelector: {} # pods with this label, in any namespace
          podSelector:
            matchLabels:
              endpointsync-wait: "true"
      ports:
        - {protocol: TCP, port: 10271}

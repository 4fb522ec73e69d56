# Lets Prometheus through the chart's NetworkPolicy. Set the namespace below to Prometheus's.
#
# Apply this ONLY where a policy already selects the controller's pods, as it does with
# controller.networkPolicy.enabled. As the only policy, it would block all other traffic to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: endpointsync-metrics
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: ingress-nginx # or the chart's alias; without it, other pods may be cut off
      app.kubernetes.io/component: controller
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {protocol: TCP, port: 10271}

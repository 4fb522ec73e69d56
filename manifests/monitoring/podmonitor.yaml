apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: endpointsync
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ingress-nginx
      app.kubernetes.io/component: controller
  podMetricsEndpoints:
    - port: endpointsync
      interval: 30s
      relabelings:
        - targetLabel: job
          replacement: endpointsync

apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: endpointsync
  labels:
    release: kube-prometheus-stack # it selects by the name of its own Helm release
spec:
  selector: # an alias changes the chart's name label; only our pods have the port below
    matchLabels:
      app.kubernetes.io/component: controller
  podMetricsEndpoints:
    - port: endpointsync
      interval: 30s
      relabelings:
        - targetLabel: job
          replacement: endpointsync

# docs/monitoring.md has the advice for each alert.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: endpointsync
  labels:
    release: kube-prometheus-stack # it selects by the name of its own Helm release
spec:
  groups:
    - name: endpointsync
      rules:
        - alert: EndpointsyncDown
          expr: up{job="endpointsync"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "The sidecar in {{ $labels.pod }} does not answer."
        - alert: EndpointsyncRestarting
          expr: increase(endpointsync_restarts_total[30m]) > 2
          labels: {severity: warning}
          annotations:
            summary: "The sidecar's worker in {{ $labels.pod }} keeps ending with a {{ $labels.cause }}."
        - alert: EndpointsyncUnhealthy
          expr: endpointsync_healthy == 0 unless on (job, instance) endpointsync_info{mode=~"off|paused"}
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "nginx in {{ $labels.pod }} is not following the cluster through endpointsync."
        - alert: EndpointsyncPaused
          expr: endpointsync_info{mode="paused"} == 1
          for: 1h
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.pod }} has been paused for an hour."
        - alert: EndpointsyncWatchStale
          expr: endpointsync_watch_age_seconds > 30
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} has no proof that its view of {{ $labels.kind }} is current."
        - alert: EndpointsyncSlowPushes
          expr: histogram_quantile(0.99, rate(endpointsync_event_to_ack_seconds_bucket[10m])) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Changes take over a second to reach nginx in {{ $labels.pod }}."
        - alert: EndpointsyncPodEjected
          expr: endpointsync_ejected_seconds{mode="enforce"} > 120
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.peer }} of {{ $labels.backend }} is ready but {{ $labels.cause }}. {{ $labels.pod }} ejected it {{ $value | humanizeDuration }} ago."
        - alert: EndpointsyncDictFilling
          expr: endpointsync_dict_used_bytes / endpointsync_dict_capacity_bytes > 0.8
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The {{ $labels.plane }} dict in {{ $labels.pod }} is over 80% full."
        - alert: EndpointsyncLuaErrors
          expr: increase(endpointsync_lua_errors_total[10m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "The Lua module in {{ $labels.pod }} has failed and fallen back."
        - alert: EndpointsyncBackendsLeftOut
          expr: endpointsync_backends{reason=~"ambiguous|unconfirmed|unreadable|too-large|topology-unknown|rejected"} > 0
          for: 30m
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.pod }} leaves backends to the controller as {{ $labels.reason }}."
        - alert: EndpointsyncAuditDifferences
          expr: increase(endpointsync_audit_differences_total[1h]) > 2
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} keeps finding differences at its {{ $labels.source }} side."
        - alert: EndpointsyncIgnoredSetting
          expr: endpointsync_setting_problems > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} is ignoring a live setting."

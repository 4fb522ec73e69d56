# Each runbook_url is a placeholder. docs/monitoring.md has the advice, and how to link to it.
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
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncdown
        - alert: EndpointsyncMissing
          # A pod without the sidecar is no target of ours, so another exporter must tell of it:
          # kube-state-metrics, or the controller itself.
          expr: |
            group by (namespace, pod) (
              (
                kube_pod_container_info{image_spec=~".*ingress-nginx/controller.*"}
                and on (namespace, pod) kube_pod_status_phase{phase="Running"} == 1
              )
              or nginx_ingress_controller_build_info
            )
            unless on (namespace, pod) up{job="endpointsync"}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The controller in {{ $labels.namespace }}/{{ $labels.pod }} has no sidecar that Prometheus scrapes."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncmissing
        - alert: EndpointsyncAbsent
          expr: absent(up{job="endpointsync"})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "No replica has a sidecar that Prometheus scrapes."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncabsent
        - alert: EndpointsyncControllerBehind
          # The gauge falls whenever the controller catches up with the oldest change.
          expr: |
            endpointsync_controller_behind_seconds >= 360
            or (endpointsync_controller_behind_seconds >= 180 and resets(endpointsync_controller_behind_seconds[3m]) == 0)
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "The controller in {{ $labels.pod }} is stuck, {{ $value | humanizeDuration }} behind on its {{ $labels.plane }} backends. A pause would put nginx on its old lists."
            runbook_url: https://example.com/docs/monitoring.md#endpointsynccontrollerbehind
        - alert: EndpointsyncControllerSlow
          expr: |
            endpointsync_controller_behind_seconds >= 30 < 360
            unless (endpointsync_controller_behind_seconds >= 180 and resets(endpointsync_controller_behind_seconds[3m]) == 0)
          for: 5m
          labels: {severity: info}
          annotations:
            summary: "The controller in {{ $labels.pod }} works, but is {{ $value | humanizeDuration }} behind on its {{ $labels.plane }} backends."
            runbook_url: https://example.com/docs/monitoring.md#endpointsynccontrollerslow
        - alert: EndpointsyncBackendFailing
          expr: group by (namespace, plane, backend, cause) (endpointsync_backend_failing)
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: '{{ $labels.backend }} {{ if eq $labels.cause "empty" }}has no ready pod{{ else if eq $labels.cause "withheld" }}fails while endpointsync holds its ready pods back{{ else }}fails at every pod: {{ $labels.cause }}{{ end }}.'
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncbackendfailing
        - alert: EndpointsyncRestarting
          expr: increase(endpointsync_restarts_total[30m]) > 2
          labels: {severity: warning}
          annotations:
            summary: "The sidecar's worker in {{ $labels.pod }} keeps ending with a {{ $labels.cause }}."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncrestarting
        - alert: EndpointsyncUnhealthy
          expr: endpointsync_healthy == 0 unless on (job, instance) endpointsync_info{mode=~"off|paused"}
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "nginx in {{ $labels.pod }} is not following the cluster through endpointsync."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncunhealthy
        - alert: EndpointsyncPaused
          expr: endpointsync_info{mode="paused"} == 1
          for: 1h
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.pod }} has been paused for an hour."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncpaused
        - alert: EndpointsyncWatchStale
          expr: endpointsync_watch_age_seconds > 30
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} has no proof that its view of {{ $labels.kind }} is current."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncwatchstale
        - alert: EndpointsyncSlowPushes
          expr: histogram_quantile(0.99, rate(endpointsync_event_to_ack_seconds_bucket[10m])) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Changes take over a second to reach nginx in {{ $labels.pod }}."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncslowpushes
        - alert: EndpointsyncPodEjected
          expr: endpointsync_ejected_seconds{mode="enforce"} > 120
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.peer }} of {{ $labels.backend }} is ready but {{ $labels.cause }}. {{ $labels.pod }} ejected it {{ $value | humanizeDuration }} ago."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncpodejected
        - alert: EndpointsyncDictFilling
          expr: endpointsync_dict_used_bytes / endpointsync_dict_capacity_bytes > 0.8
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The {{ $labels.plane }} dict in {{ $labels.pod }} is over 80% full."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncdictfilling
        - alert: EndpointsyncLuaErrors
          expr: increase(endpointsync_lua_errors_total[10m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "The Lua module in {{ $labels.pod }} has failed and fallen back."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncluaerrors
        - alert: EndpointsyncBackendsLeftOut
          expr: endpointsync_backends{reason=~"ambiguous|unconfirmed|unreadable|too-large|topology-unknown|rejected"} > 0
          for: 30m
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.pod }} leaves backends to the controller as {{ $labels.reason }}."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncbackendsleftout
        - alert: EndpointsyncAuditDifferences
          expr: increase(endpointsync_audit_differences_total[1h]) > 2
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} keeps finding differences at its {{ $labels.source }} side."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncauditdifferences
        - alert: EndpointsyncIgnoredSetting
          expr: endpointsync_setting_problems > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} is ignoring a setting."
            runbook_url: https://example.com/docs/monitoring.md#endpointsyncignoredsetting

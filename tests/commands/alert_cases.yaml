# One case for each alert in manifests/monitoring/. test_alerts.py gives them to promtool.
#
#   firing   series that make it fire, in promtool's notation with one sample a minute
#   minute   when it first fires; a minute earlier it must not
#   alerts   each alert that then fires: its labels, and its summary
#   quiet    series that come close, and must never make it fire
EndpointsyncDown:
  firing: {'up{job="endpointsync",pod="a"}': 0x90}
  minute: 5
  alerts:
    - labels: {severity: critical, job: endpointsync, pod: a}
      summary: The sidecar in a does not answer.
  quiet:
    up{job="endpointsync",pod="a"}: 1x90
    up{job="endpointsync",pod="restarted"}: 0x3 1x90
    up{job="other",pod="a"}: 0x90

EndpointsyncMissing:
  firing:
    kube_pod_container_info{namespace="edge",pod="a",image_spec="example.com/ingress-nginx/controller:v1"}: 1x90
    kube_pod_status_phase{namespace="edge",pod="a",phase="Running"}: 1x90
    nginx_ingress_controller_build_info{namespace="edge",pod="b"}: 1x90
    up{job="endpointsync",namespace="edge",pod="c"}: 1x90
  minute: 15
  alerts:
    - labels: {severity: warning, namespace: edge, pod: a}
      summary: The controller in edge/a has no sidecar that Prometheus scrapes.
    - labels: {severity: warning, namespace: edge, pod: b}
      summary: The controller in edge/b has no sidecar that Prometheus scrapes.
  quiet:
    nginx_ingress_controller_build_info{namespace="edge",pod="a"}: 1x90
    up{job="endpointsync",namespace="edge",pod="a"}: 0x90 # EndpointsyncDown is for this pod.
    kube_pod_container_info{namespace="edge",pod="pending",image_spec="example.com/ingress-nginx/controller:v1"}: 1x90
    kube_pod_status_phase{namespace="edge",pod="pending",phase="Running"}: 0x90
    kube_pod_container_info{namespace="shop",pod="web",image_spec="example.com/web:v1"}: 1x90
    kube_pod_status_phase{namespace="shop",pod="web",phase="Running"}: 1x90

EndpointsyncAbsent:
  firing: {'up{job="other"}': 1x90}
  minute: 15
  alerts:
    - labels: {severity: warning, job: endpointsync}
      summary: No replica has a sidecar that Prometheus scrapes.
  quiet: {'up{job="endpointsync",pod="a"}': 0x90}

EndpointsyncControllerBehind:
  firing: {'endpointsync_controller_behind_seconds{pod="a",plane="http"}': 0+60x90}
  minute: 5
  alerts:
    - labels: {severity: warning, pod: a, plane: http}
      summary: The controller in a is stuck, 5m 0s behind on its http backends. A pause would put nginx on its old lists.
  quiet:
    endpointsync_controller_behind_seconds{pod="slow",plane="http"}: 190 250 190 250 190 250 190 250 190 250 0x80
    endpointsync_controller_behind_seconds{pod="idle",plane="http"}: 0x90
    endpointsync_rule_unloaded_seconds{pod="idle",object="ingress shop/web"}: 0+60x90

EndpointsyncControllerSlow:
  firing: {'endpointsync_controller_behind_seconds{pod="a",plane="http"}': 130 70 130 190 130 190 70}
  minute: 5
  alerts:
    - labels: {severity: info, pod: a, plane: http}
      summary: The controller in a works, but is 3m 10s behind on its http backends.
  quiet:
    endpointsync_controller_behind_seconds{pod="quick",plane="http"}: 29x90
    endpointsync_controller_behind_seconds{pod="stuck",plane="http"}: 0+60x90
    endpointsync_controller_behind_seconds{pod="idle",plane="http"}: 0x90
    endpointsync_rule_unloaded_seconds{pod="idle",object="ingress shop/web"}: 0+60x90

EndpointsyncBackendFailing:
  firing:
    endpointsync_backend_failing{pod="a",backend="web",cause="refused"}: 1x90
    endpointsync_backend_failing{pod="b",backend="web",cause="refused"}: 1x90
    endpointsync_backend_failing{pod="a",backend="cart",cause="empty"}: 1x90
    endpointsync_backend_failing{pod="a",backend="api",cause="withheld"}: 1x90
  minute: 10
  alerts:
    - labels: {severity: warning, backend: web, cause: refused}
      summary: "web fails at every pod: refused."
    - labels: {severity: warning, backend: cart, cause: empty}
      summary: cart has no ready pod.
    - labels: {severity: warning, backend: api, cause: withheld}
      summary: api fails while endpointsync holds its ready pods back.
  quiet: {'endpointsync_backend_failing{pod="a",backend="web",cause="refused"}': 1x8 stale}

EndpointsyncRestarting:
  firing: {'endpointsync_restarts_total{pod="a",cause="crash"}': 0x39 1x4 2x4 3x40}
  minute: 50
  alerts:
    - labels: {severity: warning, pod: a, cause: crash}
      summary: The sidecar's worker in a keeps ending with a crash.
  quiet: {'endpointsync_restarts_total{pod="a",cause="crash"}': 0x9 1x4 2x39 3x40}

EndpointsyncUnhealthy:
  firing:
    endpointsync_healthy{job="endpointsync",instance="a",pod="a"}: 0x90
    endpointsync_info{job="endpointsync",instance="a",mode="enforce"}: 1x90
    endpointsync_info{job="endpointsync",instance="b",mode="paused"}: 1x90
  minute: 5
  alerts:
    - labels: {severity: warning, job: endpointsync, instance: a, pod: a}
      summary: nginx in a is not following the cluster through endpointsync.
  quiet:
    endpointsync_healthy{job="endpointsync",instance="a"}: 1x90
    endpointsync_healthy{job="endpointsync",instance="b"}: 0x90
    endpointsync_info{job="endpointsync",instance="b",mode="paused"}: 1x90
    endpointsync_healthy{job="endpointsync",instance="c"}: 0x90
    endpointsync_info{job="endpointsync",instance="c",mode="off"}: 1x90

EndpointsyncPaused:
  firing: {'endpointsync_info{pod="a",mode="paused"}': 1x90}
  minute: 60
  alerts:
    - labels: {severity: info, pod: a, mode: paused}
      summary: a has been paused for an hour.
  quiet: {'endpointsync_info{pod="a",mode="shadow"}': 1x90}

EndpointsyncWatchStale:
  firing: {'endpointsync_watch_age_seconds{pod="a",kind="services"}': 31+60x90}
  minute: 1
  alerts:
    - labels: {severity: warning, pod: a, kind: services}
      summary: a has no proof that its view of services is current.
  quiet: {'endpointsync_watch_age_seconds{pod="a",kind="services"}': 30x90}

EndpointsyncSlowPushes:
  firing: # Two changes in a hundred take over a second.
    endpointsync_event_to_ack_seconds_bucket{pod="a",le="1.0"}: 0+98x90
    endpointsync_event_to_ack_seconds_bucket{pod="a",le="2.5"}: 0+100x90
    endpointsync_event_to_ack_seconds_bucket{pod="a",le="+Inf"}: 0+100x90
  minute: 16
  alerts:
    - labels: {severity: warning, pod: a}
      summary: Changes take over a second to reach nginx in a.
  quiet: # One change in two hundred does, and in the other pod nothing changes.
    endpointsync_event_to_ack_seconds_bucket{pod="a",le="1.0"}: 0+199x90
    endpointsync_event_to_ack_seconds_bucket{pod="a",le="2.5"}: 0+200x90
    endpointsync_event_to_ack_seconds_bucket{pod="a",le="+Inf"}: 0+200x90
    endpointsync_event_to_ack_seconds_bucket{pod="b",le="1.0"}: 0x90
    endpointsync_event_to_ack_seconds_bucket{pod="b",le="2.5"}: 9x90
    endpointsync_event_to_ack_seconds_bucket{pod="b",le="+Inf"}: 9x90

EndpointsyncPodEjected:
  firing:
    endpointsync_ejected_seconds{pod="a",backend="web",peer="192.0.2.7:80",cause="silent",mode="enforce"}: 0+60x90
  minute: 3
  alerts:
    - labels: {severity: warning, pod: a, backend: web, peer: "192.0.2.7:80", cause: silent, mode: enforce}
      summary: 192.0.2.7:80 of web is ready but silent. a ejected it 3m 0s ago.
  quiet:
    endpointsync_ejected_seconds{pod="a",mode="enforce"}: 0 60 120 stale
    endpointsync_ejected_seconds{pod="b",mode="shadow"}: 0+60x90

EndpointsyncDictFilling:
  firing:
    endpointsync_dict_used_bytes{pod="a",plane="http"}: 81x90
    endpointsync_dict_capacity_bytes{pod="a",plane="http"}: 100x90
  minute: 15
  alerts:
    - labels: {severity: warning, pod: a, plane: http}
      summary: The http dict in a is over 80% full.
  quiet:
    endpointsync_dict_used_bytes{pod="a",plane="http"}: 80x90
    endpointsync_dict_capacity_bytes{pod="a",plane="http"}: 100x90

EndpointsyncLuaErrors:
  firing: {'endpointsync_lua_errors_total{pod="a",plane="http"}': 0x19 1x70}
  minute: 20
  alerts:
    - labels: {severity: warning, pod: a, plane: http}
      summary: The Lua module in a has failed and fallen back.
  quiet: # The errors are old, and then a restart of nginx resets the counter.
    endpointsync_lua_errors_total{pod="a",plane="http"}: 7x19 0x70

EndpointsyncBackendsLeftOut:
  firing: {'endpointsync_backends{pod="a",state="controller",reason="ambiguous"}': 1x90}
  minute: 30
  alerts:
    - labels: {severity: info, pod: a, state: controller, reason: ambiguous}
      summary: a leaves backends to the controller as ambiguous.
  quiet:
    endpointsync_backends{pod="a",state="controller",reason="external-name"}: 1x90
    endpointsync_backends{pod="a",state="held",reason=""}: 9x90

EndpointsyncAuditDifferences:
  firing: {'endpointsync_audit_differences_total{pod="a",source="nginx"}': 0x59 1x9 2x9 3x10}
  minute: 80
  alerts:
    - labels: {severity: warning, pod: a, source: nginx}
      summary: a keeps finding differences at its nginx side.
  quiet: {'endpointsync_audit_differences_total{pod="a",source="nginx"}': 0x9 1x9 2x59 3x10}

EndpointsyncIgnoredSetting:
  firing: {'endpointsync_setting_problems{pod="a"}': 1x90}
  minute: 5
  alerts:
    - labels: {severity: warning, pod: a}
      summary: a is ignoring a setting.
  quiet: {'endpointsync_setting_problems{pod="a"}': 0x90}

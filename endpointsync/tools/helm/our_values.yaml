# What ours.py adds to the chart's values, wherever it is missing.
controller:
  extraVolumes:
    - {name: endpointsync, emptyDir: {medium: Memory}} # on disk, it blocks the cluster autoscaler
    - {name: endpointsync-config, configMap: {name: endpointsync, optional: true}}
  extraVolumeMounts:
    - &lua {name: endpointsync, mountPath: /etc/nginx/lua/cjson}
endpointsync-install:
  args: [install]
  securityContext: &confined
    runAsNonRoot: true
    runAsUser: 101
    runAsGroup: 82
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  # docs/performance.md has the measurements. A CPU limit would only add delay.
  resources: {requests: {cpu: 25m, memory: 48Mi}, limits: {memory: 128Mi}}
  volumeMounts: [*lua]
endpointsync:
  args: [run]
  securityContext: *confined
  resources: {requests: {cpu: 25m, memory: 112Mi}, limits: {memory: 256Mi}}
  volumeMounts: [*lua, {name: endpointsync-config, mountPath: /etc/endpointsync, readOnly: true}]
  # It halts a rollout whose sidecar cannot start. Any other probe could make a serving pod unready.
  startupProbe:
    {exec: {command: [endpointsync, started]}, periodSeconds: 1, timeoutSeconds: 10, failureThreshold: 300}
  env:
    - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
    - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
    - {name: ENDPOINTSYNC_CONFIG_DIR, value: /etc/endpointsync}
stream:
  env: [{name: ENDPOINTSYNC_STREAM_PORT, value: "10272"}]
metrics:
  env:
    - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    - {name: ENDPOINTSYNC_HEALTH_ADDR, value: "[$(POD_IP)]:10271"}
  ports: [{name: endpointsync, containerPort: 10271}]

# Also covers the services in the chart's tcp and udp values.
# If you have values of your own, merge with `endpointsync helm-values` instead of adding this file.
controller:
  config:
    http-snippet: |
      include /etc/nginx/lua/cjson/http*.conf;
    stream-snippet: |
      include /etc/nginx/lua/cjson/stream*.conf;
  extraVolumes:
  - name: endpointsync
    emptyDir:
      medium: Memory
  - name: endpointsync-config
    configMap:
      name: endpointsync
      optional: true
  extraVolumeMounts:
  - name: endpointsync
    mountPath: /etc/nginx/lua/cjson
    readOnly: true
  extraInitContainers:
  - name: endpointsync-install
    image: endpointsync:0.4.0
    args:
    - install
    securityContext:
      runAsNonRoot: true
      runAsUser: 101
      runAsGroup: 82
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop:
        - ALL
      seccompProfile:
        type: RuntimeDefault
    resources:
      requests:
        cpu: 25m
        memory: 48Mi
      limits:
        memory: 128Mi
    volumeMounts:
    - name: endpointsync
      mountPath: /etc/nginx/lua/cjson
    env:
    - name: ENDPOINTSYNC_STREAM_PORT
      value: '10272'
  - name: endpointsync
    image: endpointsync:0.4.0
    args:
    - run
    securityContext:
      runAsNonRoot: true
      runAsUser: 101
      runAsGroup: 82
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop:
        - ALL
      seccompProfile:
        type: RuntimeDefault
    resources:
      requests:
        cpu: 25m
        memory: 112Mi
      limits:
        memory: 256Mi
    volumeMounts:
    - name: endpointsync
      mountPath: /etc/nginx/lua/cjson
    - name: endpointsync-config
      mountPath: /etc/endpointsync
      readOnly: true
    restartPolicy: Always
    env:
    - name: POD_NAME
      valueFrom:
        fieldRef:
          fieldPath: metadata.name
    - name: POD_NAMESPACE
      valueFrom:
        fieldRef:
          fieldPath: metadata.namespace
    - name: ENDPOINTSYNC_CONFIG_DIR
      value: /etc/endpointsync
    - name: ENDPOINTSYNC_STREAM_PORT
      value: '10272'
    startupProbe:
      exec:
        command:
        - endpointsync
        - started
      periodSeconds: 1
      timeoutSeconds: 10
      failureThreshold: 300

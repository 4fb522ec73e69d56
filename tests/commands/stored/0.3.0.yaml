# The edge.
tcp: {5432: "shop/db:5432"}
defaultBackend:
  extraVolumes: &shared
    - {name: pages, emptyDir: {}}
controller:
  config:
    http-snippet: gzip_vary on;

      include /etc/nginx/lua/cjson/http*.conf; # reviewed
    stream-snippet: | # was blank before endpointsync
      include /etc/nginx/lua/cjson/stream*.conf;
  extraVolumes: # was *shared before endpointsync
    - name: pages
      emptyDir: {}
    - name: endpointsync
      emptyDir:
        medium: Memory
    - name: endpointsync-config
      configMap:
        name: endpointsync
        optional: true
  extraVolumeMounts: # was [] before endpointsync # none yet
    - name: endpointsync
      mountPath: /etc/nginx/lua/cjson
      readOnly: true
  extraEnvs:
    - {name: TZ, value: UTC}
  extraInitContainers:
    - name: endpointsync-install
      image: endpointsync:0.3.0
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
          value: "10272"
    - name: endpointsync
      image: endpointsync:0.3.0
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
      startupProbe:
        exec:
          command:
            - endpointsync
            - started
        periodSeconds: 1
        timeoutSeconds: 10
        failureThreshold: 300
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
          value: "10272"
        - name: ENDPOINTSYNC_MODE
          value: shadow
      restartPolicy: Always

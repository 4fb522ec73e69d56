{{- $controller := .Values.controller }}
apiVersion: v1
kind: ConfigMap
metadata: {name: ingress-nginx-controller}
data: {{ $controller.config | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: standin}
data: {{- (.Files.Glob "*.{lua,conf}").AsConfig | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata: {name: ingress-nginx-controller}
spec:
  selector: {app.kubernetes.io/component: controller}
  ports: [{port: 80}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ingress-nginx-controller}
spec:
  replicas: {{ $controller.replicaCount }}
  selector:
    matchLabels: {app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/component: controller}
      annotations: {{ $controller.podAnnotations | toJson }}
    spec:
      serviceAccountName: ingress-nginx
      terminationGracePeriodSeconds: 300
      initContainers: {{ $controller.extraInitContainers | toJson }}
      containers:
        - name: controller
          image: {{ $controller.image.repository }}:{{ $controller.image.tag }}
          args: [/usr/sbin/nginx, -e, stderr, -c, /standin/nginx.conf]
          securityContext: {runAsUser: 101, runAsGroup: 82}
          readinessProbe:
            httpGet: {port: 80}
            periodSeconds: 3
            timeoutSeconds: {{ $controller.readinessProbe.timeoutSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ index $controller.extraArgs "shutdown-grace-period" }}}
          volumeMounts:
            - {name: standin, mountPath: /standin}
            - {name: config, mountPath: /config}
            {{- range $controller.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: standin, configMap: {name: standin}}
        - {name: config, configMap: {name: ingress-nginx-controller}}
        {{- range $controller.extraVolumes }}
        - {{ toJson . }}
        {{- end }}

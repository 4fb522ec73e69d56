# An application whose pods keep serving until every ingress replica has stopped using them.
# docs/waiting.md explains the hook.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  replicas: 2
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels:
        app: hello
        endpointsync-wait: "true" # for networkpolicy.yaml
    spec:
      terminationGracePeriodSeconds: 45 # the hook's longest time, and then the server's own
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: nginxinc/nginx-unprivileged:stable-alpine
          ports:
            - {name: http, containerPort: 8080}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: WAIT_URL
              value: http://endpointsync-wait.ingress-nginx:10271/wait
          readinessProbe:
            httpGet: {port: http}
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  # Without a yes, fall back on a sleep. After one, leave a moment for requests
                  # that are under way and for the Service's other clients.
                  - >-
                    curl -fsS -m 25 "$WAIT_URL?replicas=all&timeout=20&address=$POD_IP"
                    || sleep 10; sleep 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  selector: {app: hello}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: hello
spec:
  ingressClassName: nginx
  rules:
    - host: hello.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: hello, port: {number: 80}}

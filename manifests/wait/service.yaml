# Gives hooks one name to call, and tells each sidecar which pods are the other replicas.
# Apply it in the controller's namespace. The port must be open: see docs/waiting.md.
apiVersion: v1
kind: Service
metadata:
  name: endpointsync-wait
spec:
  selector:
    app.kubernetes.io/name: ingress-nginx # or the chart's alias
    app.kubernetes.io/instance: ingress-nginx # the Helm release
    app.kubernetes.io/component: controller
  ports:
    - name: wait
      port: 10271
      targetPort: endpointsync # by name, so that no call goes to a replica without the sidecar

# Values for the replacements to copy. snippet.yaml deletes this resource again.
apiVersion: v1
kind: ConfigMap
metadata:
  name: endpointsync-http-words
data:
  include: |
    include /etc/nginx/lua/cjson/http*.conf;
  absent: absent
container: controller
mount: {name: endpointsync, mountPath: /etc/nginx/lua/cjson, readOnly: true}

# Text for the replacements to copy. snippet.yaml deletes this resource again.
apiVersion: v1
kind: ConfigMap
metadata:
  name: endpointsync-stream-words
data:
  include: |
    include /etc/nginx/lua/cjson/stream*.conf;
  absent: absent

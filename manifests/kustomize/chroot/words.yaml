# Text for the replacement to copy. mount.yaml deletes this resource again.
apiVersion: v1
kind: ConfigMap
metadata:
  name: endpointsync-chroot-words
data:
  path: /chroot/etc/nginx/lua/cjson

apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: move-the-mount}
replacements:
  - source: {name: endpointsync-chroot-words, fieldPath: data.path}
    targets:
      - select: {group: apps, annotationSelector: endpointsync=target}
        fieldPaths: ["spec.template.spec.containers.[name=controller].volumeMounts.[name=endpointsync].mountPath"]
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: delete-the-words}
patch: |-
  {apiVersion: v1, kind: ConfigMap, metadata: {name: endpointsync-chroot-words}, $patch: delete}

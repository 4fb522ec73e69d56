# Appends our include to stream-snippet, unless it is there: nginx would refuse it twice.
#
# Kustomize can choose only by labels and annotations. So the snippet is copied into annotations,
# and each copy is cut down to the word "absent" unless it has the text that we look for.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: make-sure-of-data}
target: {kind: ConfigMap, annotationSelector: endpointsync=target}
patch: |-
  {apiVersion: v1, kind: ConfigMap, metadata: {name: any}, data: {endpointsync: ""}}
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: copy-the-snippet}
target: {kind: ConfigMap, annotationSelector: endpointsync=target}
patch: |-
  - {op: remove, path: /data/endpointsync}
  - {op: copy, from: /data/stream-snippet, path: /metadata/annotations/endpointsync-include}
  - {op: copy, from: /data/stream-snippet, path: /metadata/annotations/endpointsync-include-is-commented-out}
---
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: add-the-include}
replacements:
  - source: {name: endpointsync-stream-words, fieldPath: data.include}
    targets:
      - select: {kind: ConfigMap, annotationSelector: endpointsync-include=null} # no snippet yet
        fieldPaths: [data.stream-snippet, metadata.annotations.endpointsync-include]
        options: {create: true}
  - source: {name: endpointsync-stream-words, fieldPath: data.absent}
    targets:
      - select: {kind: ConfigMap, annotationSelector: endpointsync=target}
        fieldPaths: [metadata.annotations.endpointsync-include]
        options: {delimiter: /etc/nginx/lua/cjson/stream*.conf, index: 0}
      - select: {kind: ConfigMap, annotationSelector: endpointsync=target}
        fieldPaths: [metadata.annotations.endpointsync-include-is-commented-out]
        options: {delimiter: "# include /etc/nginx/lua/cjson/stream*.conf", index: 0}
  - source: {name: endpointsync-stream-words, fieldPath: data.include}
    targets:
      - select: {kind: ConfigMap, annotationSelector: endpointsync-include=absent}
        fieldPaths: [data.stream-snippet]
        options: {delimiter: "\n", index: 1000000} # past the last line
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: check-and-tidy-up}
target: {kind: ConfigMap, annotationSelector: endpointsync=target}
patch: |-
  - {op: test, path: /metadata/annotations/endpointsync-include-is-commented-out, value: absent}
  - {op: remove, path: /metadata/annotations/endpointsync-include-is-commented-out}
  - {op: remove, path: /metadata/annotations/endpointsync-include}
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: delete-the-words}
patch: |-
  {apiVersion: v1, kind: ConfigMap, metadata: {name: endpointsync-stream-words}, $patch: delete}

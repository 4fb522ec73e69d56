# Mounts our volume in the controller.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: mount}
replacements:
  - source: {name: endpointsync-http-words, fieldPath: container}
    targets: # this changes nothing, but fails where no container has the name
      - select: {group: apps, annotationSelector: endpointsync=target}
        fieldPaths: ["spec.template.spec.containers.[name=controller].name"]
  - source: {name: endpointsync-http-words, fieldPath: mount}
    targets:
      - select: {group: apps, annotationSelector: endpointsync=target}
        fieldPaths: ["spec.template.spec.containers.[name=controller].volumeMounts.[name=endpointsync]"]
        options: {create: true}

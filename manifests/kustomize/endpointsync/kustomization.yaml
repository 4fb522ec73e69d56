# Adds a native sidecar to ingress-nginx's manifests. The other components go after this one.
# It appends to http-snippet. A patch of yours that sets it later must have the include too.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [save]
resources: [words.yaml]
transformers: [require.yaml, pod.yaml, restore, mount.yaml, snippet.yaml]

# For a controller that runs the chroot image: moves its mount under /chroot.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [words.yaml]
transformers: [mount.yaml]
components: [../endpointsync/find]

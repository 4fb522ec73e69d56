# Part of the other components: a transformer that puts back the containers which ../save copied.
resources: [transformer.yaml]

# The edge.
tcp: {5432: "shop/db:5432"}
defaultBackend:
  extraVolumes: &shared
    - {name: pages, emptyDir: {}}
controller:
  config:
    http-snippet: gzip_vary on; # reviewed
    stream-snippet:
  extraVolumes: *shared
  extraVolumeMounts: [] # none yet
  extraEnvs:
    - {name: TZ, value: UTC}

"""The sidecar's HTTP server, which answers health checks, Prometheus, preStop hooks and commands
such as `status`. routes.py has the routes, and the other files build their answers."""

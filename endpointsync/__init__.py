"""A sidecar for ingress-nginx. It watches EndpointSlices and sends pod addresses to nginx, without
waiting for the controller's sync or for a reload."""

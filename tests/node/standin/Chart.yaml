apiVersion: v2
name: standin
description: Runs the stand-in host, and takes the values that endpointsync sets. It proves nothing about ingress-nginx.
version: 0.0.0

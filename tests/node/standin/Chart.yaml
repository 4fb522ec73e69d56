apiVersion: v2
name: standin
description: Runs the stand-in for ingress-nginx's Lua, and takes the values that endpointsync sets. It proves nothing about ingress-nginx.
version: 0.0.0

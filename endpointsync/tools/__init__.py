"""The commands that run on an operator's own machine: `fleet` and `helm-values`. The sidecar never
imports them."""

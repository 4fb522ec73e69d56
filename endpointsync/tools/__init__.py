"""What runs on a workstation. The sidecar never imports it."""

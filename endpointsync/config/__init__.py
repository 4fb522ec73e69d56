"""Settings, from the environment and from the live directory."""

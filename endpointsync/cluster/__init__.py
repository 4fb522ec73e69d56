"""From the API server to objects in the cache."""

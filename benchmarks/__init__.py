"""Measures endpointsync from outside, by which pod answers a request."""

"""Sends the sidecar's pod addresses to its Lua module in nginx, and reads nginx's state."""

"""The lines in the controller's ConfigMap that give nginx our dicts."""


def include_line(plane: str) -> str:
    """Without the mount, its glob matches nothing."""
    return f"include /etc/nginx/lua/cjson/{plane}*.conf;"


def has_include(snippet: str, plane: str) -> bool:
    code = " ".join(line.partition("#")[0] for line in snippet.splitlines())
    return include_line(plane) in " ".join(code.replace('"', "").split())

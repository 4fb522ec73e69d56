"""The lines that the controller's ConfigMap needs in its `http-snippet` and `stream-snippet`.

Each includes the file that declares endpointsync's shared dicts for one *plane*: "http" or
"stream".
"""


def include_line(plane: str) -> str:
    """Returns the `include` directive. It has a glob, so that nginx still starts in a pod that
    lacks our volume: a glob may match nothing, but a plain file name must exist."""
    return f"include /etc/nginx/lua/cjson/{plane}*.conf;"


def has_include(snippet: str, plane: str) -> bool:
    """Whether a snippet has the directive, ignoring comments, double quotes and extra spaces."""
    code = " ".join(line.partition("#")[0] for line in snippet.splitlines())
    return include_line(plane) in " ".join(code.replace('"', "").split())

"""The scripted controller's nginx.conf. It sets the variables that the real template sets."""

from tests.lab import UPSTREAM, nginx
from tests.lab.routes import CATCH_ALL, Location

_CONF = """
%(main)s
worker_processes %(workers)d;
worker_shutdown_timeout 240s;
error_log stderr;
http {
    %(temp)s
    access_log off;
    keepalive_requests 1000000;
    uninitialized_variable_warn off;
    server_names_hash_max_size 262144;
    server_names_hash_bucket_size 256;
    lua_package_path "%(path)s";
    lua_shared_dict configuration_data %(post_limit)dk;
    lua_shared_dict balancer_ewma 4m;
    lua_shared_dict balancer_ewma_last_touched_at 4m;
    lua_shared_dict balancer_ewma_locks 1m;
    init_by_lua_block {
        require("lua_ingress").set_config({}) require("configuration") require("balancer")
    }
    init_worker_by_lua_block {
        math.randomseed(ngx.worker.pid())
        require("balancer").init_worker()
    }
    geo $literal_dollar { default "$"; }
    %(snippet)s
    %(certificate)s
    map $host $host_namespace { ~^([^-]+)- $1; }
    map $host $host_service { ~^[^-]+-(.+)-[^-]+$ $1; }
    map $host $host_port { ~([^-]+)$ $1; }
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_next_upstream_tries 3;
    proxy_connect_timeout 5s;
    upstream pods {
        server 0.0.0.1;
        balancer_by_lua_block { require("balancer").balance() }
        keepalive 320;
    }
    %(servers)s
    server {
        listen 127.0.0.1:%(status_port)d;
        keepalive_timeout 0;
        client_max_body_size 128m;
        client_body_buffer_size 128m;
        location /nginx_status { stub_status on; }
        location /configuration { content_by_lua_block { require("configuration").call() } }
    }
}
"""
_LOCATION = """
location %(match)s {
    set $namespace "%(namespace)s";
    set $ingress_name "%(ingress)s";
    set $service_name "%(service)s";
    set $service_port "%(port)s";
    set $location_path "%(path)s";
    set $proxy_upstream_name "%(upstream)s";
    set $proxy_alternative_upstream_name "";
    set $balancer_ewma_score -1;
    rewrite_by_lua_block { require("balancer").rewrite() }
    header_filter_by_lua_block { require("lua_ingress").header() }
    log_by_lua_block { require("balancer").log() }
    %(directives)s
}
"""
_ERROR_LOCATION = "location @%s { set $proxy_upstream_name %s; proxy_pass http://pods; }\n"
_CERTIFICATE = "ssl_certificate %s; ssl_certificate_key %s;"
_PASS = {"GRPC": "grpc_pass grpc://pods;", "HTTPS": "proxy_pass https://pods;"}
# The catch-all server takes a host name for the name of a backend.
_BY_NAME = Location(
    "/", "Prefix", "$host_namespace", "", "$host_service", "$host_port", {}, "$host", None
)
_STREAM_CONF = """
stream {
    lua_package_path "%(path)s";
    lua_shared_dict tcp_udp_configuration_data 5m;
    lua_add_variable $proxy_upstream_name;
    init_by_lua_block {
        require("configuration") require("tcp_udp_configuration") require("tcp_udp_balancer")
    }
    init_worker_by_lua_block { require("tcp_udp_balancer").init_worker() }
    upstream pods {
        server 0.0.0.1:1;
        balancer_by_lua_block { require("tcp_udp_balancer").balance() }
    }
    server {
        listen 127.0.0.1:%(port)d;
        content_by_lua_block { require("tcp_udp_configuration").call() }
    }
    proxy_responses 1;
    proxy_next_upstream_tries 3;
    %(servers)s
    %(snippet)s
}
"""
_STREAM_SERVER = """
server {
    listen 127.0.0.1:%d %s reuseport;
    preread_by_lua_block { ngx.var.proxy_upstream_name = "%s" }
    proxy_pass pods;
}
"""


def render(ingress, servers, streams, config, ca_files):
    """`config` is the data of the ConfigMap. `ca_files` has the CA of each host that has one."""
    shared = {"path": f"{ingress.mount.parent}/?.lua;{ingress.host_lua}/?.lua;;"}
    blocks = [_server(ingress, host, servers[host], config, ca_files) for host in sorted(servers)]
    certificate = ingress.serves_https and ingress.certificate
    conf = nginx.preamble(bool(UPSTREAM)) + _CONF % {
        **shared,
        "main": ingress.snippet("main", ingress.mount),
        "workers": ingress.worker_count,
        "post_limit": ingress.post_limit_mib * 1024,
        "temp": nginx.temp_paths(bool(UPSTREAM)),
        "snippet": ingress.snippet("http", ingress.mount),
        "certificate": _CERTIFICATE % (certificate, certificate) if certificate else "",
        "servers": "".join([*blocks, *_www_redirects(ingress, servers)]),
        "status_port": ingress.status_port,
    }
    if not UPSTREAM:  # Debian's nginx has no Lua for streams
        return conf
    listeners = "".join(
        _STREAM_SERVER % (each["port"], "udp" * each["name"].startswith("udp"), each["name"])
        for each in streams
    )
    return conf + _STREAM_CONF % {
        **shared,
        "port": ingress.stream_port,
        "servers": listeners,
        "snippet": ingress.snippet("stream", ingress.mount),
    }


def _listen(ingress, host):
    options = " default_server reuseport backlog=4096" * (host == CATCH_ALL)
    https = f"listen 127.0.0.1:{ingress.https_port} ssl{options};" * ingress.serves_https
    return f"listen 127.0.0.1:{ingress.port}{options};{https}"


def _www_redirects(ingress, servers):
    for host in sorted(servers):
        twin = host.removeprefix("www.") if host.startswith("www.") else f"www.{host}"
        if servers[host].note("from-to-www-redirect") == "true" and twin not in servers:
            redirect = f"return 308 http://{host}$request_uri;"
            yield f"server {{ server_name {twin}; {_listen(ingress, twin)} {redirect} }}\n"


def _server(ingress, host, server, config, ca_files):
    name = host
    if host.startswith("*."):
        name = r"~^(?<subdomain>[\w-]+)" + host[1:].replace(".", r"\.") + "$"
    aliases = server.note("server-alias").replace(",", " ")
    lines = [f'server_name "{name}" {aliases};', _listen(ingress, host)]
    if host in ca_files:
        lines.append(f"ssl_client_certificate {ca_files[host]}; ssl_verify_client on;")
    lines.append(server.note("server-snippet"))

    # One path that is a regular expression makes all of them so, and the longest comes first.
    locations = sorted(server.locations.values(), key=lambda each: (-len(each.path), each.path))
    as_regex = any(each.is_regex for each in locations)
    has_root = any(each.path == "/" for each in locations)
    if not has_root and host == CATCH_ALL:
        locations.append(_BY_NAME)
    elif not has_root:
        lines.append("location / { return 404; }")
    for each in locations:
        values = each._asdict() | {"directives": _directives(each, config)}
        values["path"] = each.path.replace("$", "${literal_dollar}")
        lines += [_LOCATION % (values | {"match": match}) for match in _matches(each, as_regex)]
    error_backends = {each.error_backend for each in locations} - {None}
    lines += [_ERROR_LOCATION % (each, each) for each in sorted(error_backends)]
    return "server {\n" + "\n".join(lines) + "}\n"


def _matches(location, as_regex):
    """A Prefix path matches whole segments, for which it takes two locations."""
    path = location.path
    if location.path_type == "Prefix" and path != "/" and not location.is_regex:
        matches = [("", path.removesuffix("/") + "/"), ("=", path)]
    else:
        matches = [("=" * (location.path_type == "Exact"), path)]
    return [f'~* "^{path}"' if as_regex else f'{sign} "{path}"' for sign, path in matches]


def _directives(location, config):
    notes, lines = location.notes, []
    for key, directive in (("denylist-source-range", "deny"), ("whitelist-source-range", "allow")):
        ranges = notes.get(key, config.get(key, ""))
        lines += [f"{directive} {each};" for each in ranges.split(",") if each]
    if lines and lines[-1].startswith("allow"):
        lines.append("deny all;")
    has_global_auth = "global-auth-url" in config and notes.get("enable-global-auth") != "false"
    if "auth-url" in notes or has_global_auth:  # the lab has only services that refuse everyone
        lines.append("access_by_lua_block { ngx.exit(401) }")
    for key in ("proxy-next-upstream", "proxy-read-timeout"):
        if key in notes:
            lines.append(f"{key.replace('-', '_')} {notes[key]};")
    if location.error_backend:
        statuses = notes["custom-http-errors"].replace(",", " ")
        lines.append(
            f"proxy_intercept_errors on; error_page {statuses} = @{location.error_backend};"
        )
    lines.append(notes.get("configuration-snippet", ""))
    if location.rewrites:
        lines.append(f'rewrite "(?i){location.path}" {notes["rewrite-target"]} break;')
    lines.append(_PASS.get(notes.get("backend-protocol"), "proxy_pass http://pods;"))
    return "\n".join(lines)

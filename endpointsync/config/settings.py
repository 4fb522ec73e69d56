"""Defines every setting, with its default and its valid values, and reads them from the
environment.

Each field of Settings is one variable: `lease_seconds` is ENDPOINTSYNC_LEASE_SECONDS.
"""

import difflib
import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from endpointsync.config.duration import parse_seconds
from endpointsync.config.local import LUA_DIR, MIB, PREFIX, Address, unquote

_LABEL = r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"
NAMESPACED_NAME = r"^[a-z0-9-]{1,63}/[a-z0-9.-]{1,253}$"


class SettingsError(Exception):
    """Some settings are invalid. The message has one line for each."""


def _match(pattern: str, text: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII):
        return found
    raise ValueError(text)


def _size(text: str) -> int:
    number, unit = _match(r"(\d+) *(?:([kmg])i?b?)?", text).groups("")
    return int(number) << {"": 0, "k": 10, "m": 20, "g": 30}[unit.lower()]


def _address(text: str) -> Address:
    bracketed, plain, port = _match(r"(?:\[(.+)\]|([^:]*)):(\d+)", text).groups("")
    host = (bracketed or plain or "0.0.0.0").lower().replace("localhost", "127.0.0.1")
    if not 0 < int(port) < 65536:
        raise ValueError(text)
    return Address(str(ipaddress.ip_address(host)), int(port))


def _url(text: str) -> str:
    return f"http://{_address(_match(r'(?:http://)?([^/]+)/?', text)[1])}"


def parse_version(text: str) -> tuple[int, int, int]:
    major, minor, patch = _match(r"v?(\d+)\.(\d+)(?:\.(\d+))?([-+].*)?", text).groups("0")[:3]
    return int(major), int(minor), int(patch)


def _names(text: str) -> list[str]:
    return re.findall(r"""[^\s,;"'\[\]]+""", text.lower())


def _level(text: str) -> str:
    return "warning" if text.lower() == "warn" else text.lower()


_lower = BeforeValidator(str.lower)
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Size = Annotated[int, BeforeValidator(_size)]
Namespace = Annotated[str, Field(pattern=_LABEL)]
Namespaces = Annotated[frozenset[Namespace | Literal["*"]], BeforeValidator(_names)]
_SWITCH = "true or false"
_NAMES = "namespace names, separated by commas or spaces, or * for all"


class Settings(BaseModel):
    """A field's description completes the sentence "It must be ..."."""

    model_config = ConfigDict(frozen=True)

    mode: Annotated[Literal["enforce", "shadow", "off"], _lower] = Field(
        "enforce", description="enforce, shadow or off"
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_level)] = (
        Field("info", description="debug, info, warning or error")
    )
    # If this is unset, every namespace is allowed. Someone who writes [] hardly means that, so an
    # empty list is invalid.
    allow_namespaces: Namespaces = Field(frozenset(), min_length=1, description=_NAMES)
    deny_namespaces: Namespaces = Field(frozenset(), description=_NAMES)

    # How long nginx uses the sidecar's addresses after it last heard from it. The default is long
    # enough for a container restart, and short enough that a dead sidecar does little harm.
    lease_seconds: Seconds = Field(10, ge=2, le=300, description="2 to 300 seconds")
    # How long the sidecar keeps its last addresses in nginx when it cannot show that they are
    # current. The default outlasts a restart of the API server.
    max_stale_seconds: Seconds = Field(60, ge=3, le=86400, description="3 to 86400 seconds")
    # How long nginx workers from before a reload may still be serving. The default is the
    # controller's default worker-shutdown-timeout.
    drain_seconds: Seconds = Field(240, le=86400, description="0 to 86400 seconds")
    # How long the sidecar keeps working after SIGTERM while nginx still serves. The default is just
    # under the chart's grace period of 300 s, so that it exits before it is killed.
    shutdown_seconds: Seconds = Field(290, le=86400, description="0 to 86400 seconds")
    # The time between two audits, which compare the cache with the API server. It is long because
    # an audit is only a safety net, and costs a full list.
    audit_seconds: Seconds = Field(600, ge=1, le=86400, description="1 to 86400 seconds")

    # If this is false, a new pod can get requests before nginx has loaded the access rules that
    # were deployed with it.
    rules_first: bool = Field(True, description=_SWITCH)

    # Takes out pods that accept no connection. It is off by default, because the sidecar then makes
    # connections of its own to pods.
    eject: bool = Field(False, description=_SWITCH)
    least_busy_namespaces: Namespaces = Field(frozenset(), description=_NAMES)
    use_terminating: bool = Field(False, description=_SWITCH)
    drain_sticky: bool = Field(False, description=_SWITCH)
    slices_by_label: bool = Field(False, description=_SWITCH)
    zone_fallback: bool = Field(False, description=_SWITCH)

    lua_dir: Path = Field(LUA_DIR, description="a path")
    config_dir: Path | None = Field(None, description="a path")
    nginx_url: Annotated[str, BeforeValidator(_url)] = Field(
        "http://127.0.0.1:10246",
        description="an IP address and port such as http://127.0.0.1:10246",
    )
    stream_port: int | None = Field(None, ge=1, le=65535, description="a port from 1 to 65535")
    health_addr: Annotated[Address, BeforeValidator(_address)] = Field(
        Address("127.0.0.1", 10271), description="an IP address and port such as 127.0.0.1:10271"
    )
    dict_size: Size = Field(
        64 * MIB, ge=64 * 1024, le=2048 * MIB, description="a size from 64k to 2g, such as 32m"
    )
    memory_limit: Size | None = Field(
        None, ge=64 * MIB, description="a size of at least 64m, such as 256m"
    )

    # These five describe the controller. Unless they are set, the sidecar learns them from its own
    # Pod and Node.
    watch_namespace: Annotated[Namespace | Literal["*"], _lower] | None = Field(
        None, description="a namespace name, or * for all"
    )
    topology_routing: bool | None = Field(None, description=_SWITCH)
    zone: str | None = Field(None, description="a zone name")
    controller_version: Annotated[tuple[int, int, int], BeforeValidator(parse_version)] | None = (
        Field(None, description="a version such as 1.15.1")
    )
    controller_configmap: Annotated[str, Field(pattern=NAMESPACED_NAME), _lower] | None = Field(
        None, description="a namespace and name such as ingress-nginx/ingress-nginx-controller"
    )


# The settings that a file in `config_dir` can change while the sidecar runs.
LIVE = frozenset(
    {"mode", "log_level", "allow_namespaces", "deny_namespaces", "rules_first"}
    | {"lease_seconds", "max_stale_seconds", "drain_seconds", "shutdown_seconds", "audit_seconds"}
    | {"eject", "use_terminating", "drain_sticky", "slices_by_label", "zone_fallback"}
    | {"least_busy_namespaces"}
)
VARIABLES = {PREFIX + field.upper(): field for field in Settings.model_fields}


def parse(variable: str, text: str) -> dict[str, Any]:
    """Returns {field: value} for a known variable, or {} if it is blank. Raises SettingsError."""
    field = VARIABLES[variable]
    if not unquote(text):
        return {}
    try:
        return {field: getattr(Settings.model_validate({field: unquote(text)}), field)}
    except ValidationError:
        allowed = Settings.model_fields[field].description
        raise SettingsError(f"{variable} is {text[:200]!r}, but must be {allowed}") from None


def unknown(name: str) -> str:
    """Returns the warning for a name that is no setting, with the nearest name that is one."""
    stems = [variable.removeprefix(PREFIX) for variable in VARIABLES]
    nearest = difflib.get_close_matches(name.upper().removeprefix(PREFIX), stems, 1, 0)[0]
    return f"{name} is not a setting and is ignored; the nearest one is {PREFIX}{nearest}"


def _is_service_link(name: str, text: str, environ: Mapping[str, str]) -> bool:
    """Whether the kubelet has set this variable for a Service in our namespace. A Service named
    endpointsync gives variables such as ENDPOINTSYNC_PORT, which are not misspelt settings."""
    if name.endswith("_PORT") and re.match(r"(tcp|udp|sctp)://", text):
        return True
    link = re.fullmatch(r"(\w+?)_(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+)", name)
    return bool(link and f"{link[1]}_SERVICE_HOST" in environ)


def from_environment(environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Returns the settings and any warnings. Raises SettingsError naming every invalid variable."""
    values: dict[str, Any] = {}
    warnings, errors = [], []
    for name, text in sorted(environ.items()):
        if _is_service_link(name, text, environ):
            continue
        if name in VARIABLES:
            try:
                values |= parse(name, text)
            except SettingsError as error:
                errors.append(str(error))
        elif name.upper().startswith(PREFIX):
            warnings.append(unknown(name))
    if errors:
        raise SettingsError("\n".join(errors))
    return Settings.model_construct().model_copy(update=values), warnings

"""Classifies the ingress controller's annotations and ConfigMap keys by their effect on a request.

After a change of a setting, the affected requests are kept from new pods until nginx has loaded it.
The class decides which requests those are, and a *harmless* setting affects none. To *guard* a path
is to decide who reaches its pods, at which URLs or with which protocol.

A name that is not listed here is assumed to do anything. docs/how-it-works.md lists the harmless
names.
"""

import enum
import fnmatch
import functools
import re


class Effect(enum.Enum):
    """What a change of one annotation can do."""

    HARMLESS = "it decides neither who reaches a pod, nor which of its URLs, nor the protocol"
    CORS = "it says which other sites may read the answers"
    CANARY_SHARE = "it says which requests a canary takes from its primary"
    OWN_PATHS = "it may guard the paths of its own Ingress"
    ACCEPTANCE = "it may guard those too, and a bad value has the whole Ingress rejected"
    SERVER = "it may guard every path of its hosts, and may have the Ingress rejected"


HARMLESS_ANNOTATIONS = (
    *("proxy-*-timeout", "proxy-body-size", "proxy-buffer*", "proxy-busy-buffers-size"),
    *("proxy-max-temp-file-size", "proxy-next-upstream*", "proxy-redirect-*", "proxy-cookie-*"),
    *("disable-proxy-intercept-errors", "enable-*-log", "limit-rate*", "limit-burst-multiplier"),
    *("affinity-mode", "session-cookie-[!n]*", "cors-max-age", "cors-expose-headers"),
    *("use-port-in-redirects", "preserve-trailing-slash", "ssl-prefer-server-ciphers"),
)
# These are harmless if their value matches the pattern. With another value the controller may
# reject the whole Ingress, and correcting the value then brings all its other rules into effect.
HARMLESS_IF_VALID = {
    "client-body-buffer-size": r"\d+[kKmM]?",
    "custom-http-errors": r"[45]\d\d(,[45]\d\d)*",
    **dict.fromkeys(("limit-rps", "limit-rpm", "limit-connections"), r"\d{1,9}"),
    "load-balance": r"round_robin|ewma",
    "upstream-hash-by": r"[\w${}-]+",
    "upstream-hash-by-subset": r"true|false",
    "upstream-hash-by-subset-size": r"\d{1,9}",
    **dict.fromkeys(("permanent-redirect-code", "temporal-redirect-code"), r"30[0-8]"),
}
HARMLESS_KEYS = (
    *("*-log", "*-log-*", "log-format-*", "*syslog*"),
    *("*gzip*", "*brotli*", "hsts*", "*opentelemetry*", "otel-*", "otlp-*"),
    *("worker-*", "max-worker-*", "*-hash-bucket-size", "*-hash-max-size"),
    *("*-timeout", "keep-alive*", "upstream-keepalive-*", "proxy-next-upstream*"),
    *("*-buffer-size", "proxy-buffer*", "proxy-busy-buffers-size", "proxy-max-temp-file-size"),
    *("proxy-body-size", "limit-*", "load-balance", "upstream-hash-by*"),
)

_CORS = ("enable-cors", "cors-allow-*")
_CANARY_SHARE = ("canary-*",)
_OWN_PATHS = (
    *("allowlist-source-range", "whitelist-source-range", "denylist-source-range"),
    *("enable-global-auth", "ssl-redirect", "force-ssl-redirect", "rewrite-target", "use-regex"),
    *("canary", "affinity", "affinity-canary-behavior", "session-cookie-name"),
    *("backend-protocol", "service-upstream", "proxy-http-version", "proxy-request-buffering"),
)
_ACCEPTANCE = (
    *("auth-type", "auth-secret*", "auth-realm", "auth-url", "auth-method", "auth-signin*"),
    *("auth-re*", "auth-proxy-set-headers", "auth-cache-*", "auth-keepalive*"),
    *("auth-always-set-cookie", "satisfy", "limit-allowlist", "limit-whitelist"),
    *("enable-modsecurity", "enable-owasp-core-rules", "modsecurity-transaction-id"),
    *("permanent-redirect", "temporal-redirect", "relative-redirects", "default-backend"),
    *("upstream-vhost", "connection-proxy-header", "x-forwarded-prefix", "custom-headers"),
    *("http2-push-preload", "mirror-*", "fastcgi-*", "*opentelemetry*"),
    *HARMLESS_IF_VALID,
)
# An unknown annotation counts as SERVER too. This list is only needed to tell the controller's
# annotations from those of other tools when the controller's annotation prefix is unknown.
_SERVER = ("auth-tls-*", "proxy-ssl-*", "ssl-*", "server-alias", "app-root", "from-to-www-*")
_EFFECTS = {
    Effect.HARMLESS: HARMLESS_ANNOTATIONS,
    Effect.CORS: _CORS,
    Effect.CANARY_SHARE: _CANARY_SHARE,
    Effect.OWN_PATHS: _OWN_PATHS,
    Effect.ACCEPTANCE: _ACCEPTANCE,
    Effect.SERVER: (*_SERVER, "*-snippet"),
}


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@functools.lru_cache(maxsize=1024)
def _listed_effect(annotation: str) -> Effect | None:
    return next((each for each, names in _EFFECTS.items() if _matches(annotation, names)), None)


def effect_of(annotation: str, value: str) -> Effect:
    """Returns the effect of an annotation, whose name is given without its prefix."""
    valid = HARMLESS_IF_VALID.get(annotation)
    if valid and re.fullmatch(valid, value, re.ASCII):
        return Effect.HARMLESS
    return _listed_effect(annotation) or Effect.SERVER


def is_the_controllers(annotation: str) -> bool:
    """Whether the controller has an annotation of this name."""
    return _listed_effect(annotation) is not None


def is_harmless_key(key: str) -> bool:
    """Whether this key of the controller's ConfigMap is harmless."""
    return _matches(key, HARMLESS_KEYS) and not key.startswith(("ssl-", "proxy-protocol-"))

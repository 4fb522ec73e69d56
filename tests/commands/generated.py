"""Values files as people write them, from a seed."""

import json
import textwrap

SNIPPETS = [
    "gzip on;",
    "'gzip on; # one of nginx'",
    '"gzip on;\\ngzip_vary on;\\n"',
    '"gzip on;\n  gzip_vary on;"',
    "|\n  map $a $b {\n\n    default 1; # café\n  }",
    "| # reviewed\n  \n  gzip on;",
    "|-\n  gzip on;",
    "|+\n  gzip on;\n",
    ">\n  gzip on;\n  gzip_vary on;",
    "|\n  # include /etc/nginx/lua/cjson/http*.conf;",
    '""',
    "",
]
SCALARS = ["2", "0755", "y", "'no'", "1e3", "22:22", "~", "${VARIABLE}", '"{{ .x }}"', "naïve 🙂"]
_FLUX = """\
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: edge}
spec:
  chart:
    spec: {chart: ingress-nginx, sourceRef: {kind: HelmRepository}} # pinned
  values:
"""
_ARGO = """\
kind: Namespace # another document
apiVersion: v1
---
apiVersion: argoproj.io/v1alpha1
kind: Application
spec:
  sources:
  - ref: other # another source
  - chart: ingress-nginx
    # renovate: datasource=helm
    helm:
"""
# The text above the values, their column, the text below, and the keys from the last document.
HOLDERS = [
    ("", 0, "", ()),
    ("# The edge.\n---\n", 0, "...\n", ()),
    ("ingress-nginx:\n", 2, "other-chart: {a: b}\n", ("ingress-nginx",)),
    (_FLUX, 4, "  interval: 1h\n", ("spec", "values")),
    (_ARGO + "      valuesObject:\n", 8, "", ("spec", "sources", 1, "helm", "valuesObject")),
    (_ARGO + "      values: |\n", 8, "  project: a\n", ("spec", "sources", 1, "helm", "values")),
]


class Writer:
    """A string in the data is YAML as it is to be written."""

    def __init__(self, chance):
        self.chance = chance
        self.step, self.dash = chance.choice([2, 3, 4]), chance.choice([0, 2, 4])

    def comment(self):
        return self.chance.choice(["", "", "", " # a: [b", "   # it's - é", "\t# tab", "  "])

    def gap(self):
        return self.chance.choice(["", "", "", "\n", "# about: the next\n", "\n# - name: old\n"])

    def block(self, value):
        if isinstance(value, list):
            items = (textwrap.indent(self.block(each), "  ").lstrip(" ") for each in value)
            return "".join(f"- {each}" for each in items)
        return "".join(self.pair(key, item) for key, item in value.items())

    def pair(self, key, value):
        key = self.chance.choice([key, key, key, f'"{key}"'])
        if isinstance(value, str):
            space = self.chance.choice([" ", " ", "   "]) if value else ""
            is_block = value.startswith(("|", ">"))
            return f"{key}:{space}{value}{'' if is_block else self.comment()}\n{self.gap()}"
        if isinstance(value, list) and self.chance.random() < 0.3:
            indent = self.chance.choice([None, 2])
            in_brackets = textwrap.indent(json.dumps(value, indent=indent), "  ").lstrip()
            return f"{key}: {in_brackets}{self.comment()}\n"
        step = " " * (self.dash if isinstance(value, list) else self.step)
        return f"{key}:{self.comment()}\n{textwrap.indent(self.gap() + self.block(value), step)}"


def values_file(chance):
    """Returns the text, and the keys to the chart's values."""

    def some(options):
        chosen = chance.sample(list(options), chance.randint(1, len(options)))
        return {key: options[key] for key in chosen}

    def items():
        own = [some({"image": "a", "x": "b"}) | {"name": name} for name in ("mine", "more")]
        return chance.choice([own, own[:1], own[:1], "[]", "[ ]", "\n  []", "null", ""])

    snippets = {f"{plane}-snippet": chance.choice(SNIPPETS) for plane in ("http", "stream")}
    config = some(snippets | {"hsts": chance.choice(SCALARS)})
    lists = ("extraVolumes", "extraVolumeMounts", "extraInitContainers", "extraContainers")
    controller = some(
        {key: items() for key in lists}
        | {"config": chance.choice([config, config, config, "{}", ""])}
        | {"podLabels": {"a": chance.choice(SCALARS)}, "kind": "DaemonSet"}
    )
    values = some(
        {"controller": chance.choice([controller] * 8 + ["{}", ""])}
        | {"tcp": {"5432": "shop/db:5432"}, "rbac": {"create": chance.choice(SCALARS)}}
    )
    if chance.random() < 0.8:
        values.setdefault("controller", controller)
    above, column, below, keys = chance.choice(HOLDERS)
    body = textwrap.indent(Writer(chance).block(values), " " * column, lambda line: line != "\n")
    return above + body + below, keys

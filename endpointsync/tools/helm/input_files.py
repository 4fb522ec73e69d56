"""Reads the files that the user gives to `helm-values`, and merges several into one as Helm would.

A file may have plain values, Kubernetes resources that hold values, or the output of `helm get
values`. With --all, that output has the chart's defaults in it too. Such *computed* values are kept
apart: they show what is in effect, but are not the text that gets edited.
"""

import functools
import json
import re
import sys
from dataclasses import dataclass
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.tools.helm import our_values, values_sources, warn
from endpointsync.tools.helm.yaml_read import MOST_BYTES, at, load, overlay

# The headings that `helm get values` prints, without and with --all.
_OWN, _COMPUTED = "USER-SUPPLIED VALUES", "COMPUTED VALUES"
_HEADING = re.compile(rf"^\ufeff?({_OWN}|{_COMPUTED}): *\r?\n", re.MULTILINE)
# SOPS records one of these options in a file of which it has encrypted only some keys.
_SOME_KEYS_ONLY = re.compile(r"encrypted_suffix|\w+_regex")


@dataclass
class Input:
    # The text to edit, as it was written. With several files, it is that of the first.
    text: str
    encoding: str  # for the result: UTF-8, with a byte order mark if the text had one
    # The data of each YAML document, which the caller changes in place.
    documents: list[Any]
    is_export: bool  # whether it is the output of `helm get values`
    computed: dict[str, Any]  # the output of `helm get values --all`, if it was given too


def _decode(file: str, name: str) -> tuple[str, str]:
    """Returns a file's text, and the encoding in which to write the result."""
    try:
        if file != "-":
            with open(file, "rb") as stream:
                content = stream.read(MOST_BYTES + 1)
        else:
            content = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise CommandError(f"{name} is larger than {MOST_BYTES >> 20} MiB")
        text = content.decode(encoding := json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot read {name}: {error}") from error
    # Empty input usually comes from a failed `helm get values`, or from `docker run` without -i.
    # Taking it to mean "no values" would make the next upgrade drop the user's values.
    if not text.strip():
        raise CommandError(f"{name} is empty; if you have no values, pipe in `echo {{}}`")
    return text, "utf-8" if encoding == "utf-8" else "utf-8-sig"


def _is_encrypted(document: Any) -> bool:
    """Whether SOPS has encrypted the document, so that an edit would break it.

    There is one exception. Releases before 0.3.0 added endpointsync in plain text to files that
    were encrypted throughout. SOPS cannot decrypt such a file until that part is removed again, so
    it does not count as encrypted.
    """
    if not at(document, "sops", "mac"):
        return False
    is_partly_plain = any(_SOME_KEYS_ONLY.fullmatch(key) for key in document["sops"])
    return is_partly_plain or our_values.INSTALLER not in str(document)


def _load(text: str, name: str) -> list[Any]:
    has_resources = re.search(r"(?m)^apiVersion:", text)
    documents = load(
        text, name, values_sources.BY_COMMENTS if has_resources else values_sources.BY_SECOND_FILE
    )
    if any(map(_is_encrypted, documents)):
        raise CommandError(f"{name} is encrypted with SOPS; decrypt it, run this, and encrypt it")
    if len(list(filter(None, documents))) > 1 and not any(
        map(values_sources.is_resource, documents)
    ):
        raise CommandError(
            values_sources.other_kind(documents)
            or f"{name} has several documents, of which Helm 3 reads the first and Helm 4 all;"
            " delete those without effect, and name the others as separate files"
        )
    return documents


def _merged(documents: list[Any]) -> dict[str, Any]:
    return functools.reduce(overlay, filter(None, documents), {})


def read(files: list[str]) -> Input:
    """Reads the files, of which "-" is standard input. Later values override earlier ones."""
    layers, computed, names = [], [], []
    for file in files:
        name = "standard input" if file == "-" else file
        text, encoding = _decode(file, name)
        above, *headed = _HEADING.split(text)
        for heading, part in zip(["", *headed[::2]], [above, *headed[1::2]], strict=True):
            documents = _load(part, name)
            if heading == _COMPUTED:
                computed += documents
            elif heading or not headed or documents != [None]:
                layers.append(Input(part, encoding, documents, heading == _OWN, {}))
                names.append(name)
    if not layers:
        raise CommandError(
            "this is the output of `helm get values --all`, with the chart's defaults in it;"
            " put the output without --all before it"
        )
    first, documents = layers[0], [each for layer in layers for each in layer.documents]
    if len(layers) > 1:
        if any(map(values_sources.is_resource, documents)):
            raise CommandError("a file of Kubernetes resources cannot be merged with other files")
        index = next((index for index, each in enumerate(first.documents) if each), 0)
        first.documents[index] = _merged(documents)
        warn(
            f"{len(layers)} sets of values became one, without the later comments; give Helm the"
            f" result alone, and drop {', '.join(dict.fromkeys(names))}: a list in a later file"
            " would replace ours"
        )
    first.is_export, first.computed = any(each.is_export for each in layers), _merged(computed)
    return first

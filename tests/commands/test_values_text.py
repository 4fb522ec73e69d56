"""`helm-values` changes only its own lines, and `--remove` gives back the same bytes."""

import json

import pytest
import yaml

from tests.commands.values import (
    IMAGE,
    OWN_VALUES,
    containers,
    helm_values,
    installed,
    merged,
    only_adds_lines,
)
from tests.lab import CHART

COMMENTED = """\
# The edge.
---
controller:   # two spaces would do
    replicaCount: 0x2

    config:
        "use-gzip": 'yes'
        http-snippet: |   # reviewed
            map $a $b { default 1; } # café

        # about the next one
        hsts: off
            # deep, and last
    extraVolumes:
      -   name: mine    # odd
          emptyDir: {}
      # - name: old
    podLabels:
      day: 2020-01-01
      none: ~
defaultBackend: {enabled: no}
# The end.
"""
SPELLINGS = {
    "as is": COMMENTED,
    "crlf": COMMENTED.replace("\n", "\r\n"),
    "mixed line breaks": COMMENTED.replace("\n", "\r\n", 3),
    "cr": COMMENTED.replace("\n", "\r"),
    "anchored list": "controller:\n  extraVolumes: &unused # a - b\n  - name: mine\n",
    "bom": "\ufeff" + COMMENTED,
    "no last line break": COMMENTED.rstrip(),
    "trailing spaces": COMMENTED.replace("\n", "  \n"),
    "only comments": "# nothing yet\n",
    "indented": "  controller:\n    kind: DaemonSet\n",
    "end marker": "controller:\n  kind: DaemonSet\n...\n",
    "empty documents": "---\n# first\n---\ncontroller:\n  kind: DaemonSet\n---\n",
    "repeated key": "controller:\n  kind: a\ncontroller:\n  kind: b\n",
    "comment, then the value": "controller:\n  config:\n    hsts: # why\n      'no'\n\n    a: b\n",
    "tab before a comment": "controller:\n  replicaCount: 2\t# two\n",
    "blank first line": "controller:\n  config:\n    http-snippet: |\n    \n      gzip on;\n",
    "blank last line": "controller:\n  config:\n    http-snippet: |\n      a;\n        \n\n",
    "lone dash": "controller:\n  extraVolumes:\n    -\n      name: mine\n",
}
EMPTIES = ["", " []", "   []  # none", " ~", " null", " # later", " []\n    # - name: old"]
SNIPPETS = [
    "gzip on;",
    "gzip on; # a comment of YAML's",
    "'gzip on; # one of nginx'",
    '"gzip on;\\ngzip_vary on;\\n"',
    '"gzip on;\n      gzip_vary on;"',
    "|-\n      gzip on;",
    "|+\n      gzip on;\n",
    "|2\n        gzip on;\n      gzip_vary on;",
    ">\n      gzip on;\n      gzip_vary on;",
    ">-\n      map $a $b {\n        default 1; }",
    "|\n      # include /etc/nginx/lua/cjson/http*.conf;",
    '""',
    "",
]


def round_trip(text, *flags):
    once = installed(text, *flags)
    assert installed(once, *flags) == once
    assert merged(once, "--remove") == text
    return once


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_diff_is_our_lines_only(name):
    text = SPELLINGS[name]
    once = round_trip(text, "--stream", "--mode", "off")
    assert only_adds_lines(text, once)
    assert containers(next(filter(None, yaml.load_all(once, yaml.CSafeLoader))))
    assert ("- run\r\n" in once) == (name == "crlf")


def test_our_lines_are_indented_like_the_users():
    assert "\n    extraVolumeMounts:\n      - name: endpointsync\n" in installed(COMMENTED)


@pytest.mark.parametrize("empty", EMPTIES)
def test_an_empty_list_comes_back_as_it_was_spelled(empty):
    once = round_trip(f"controller:\n  extraVolumes:{empty}\n  config: {{}}\n      # deep\n")
    controller = yaml.safe_load(once)["controller"]
    assert len(controller["extraVolumes"]) == 2 and "#" not in controller["config"]["http-snippet"]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_a_snippet_in_any_style_gains_one_line(snippet):
    text = f"controller:\n  config:\n    http-snippet: {snippet}\n    hsts: 'no'\n"
    before, after = (
        (yaml.safe_load(each)["controller"]["config"]["http-snippet"] or "").rstrip().splitlines()
        for each in (text, round_trip(text))
    )
    assert after == [*before, "include /etc/nginx/lua/cjson/http*.conf;"]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_stays_json(indent):
    values = {"controller": {"config": {"http-snippet": "a;"}, "extraVolumes": [{"name": "b"}]}}
    assert containers(json.loads(round_trip(json.dumps(values, indent=indent))))


def test_lists_in_brackets_and_plain_sidecars_come_back_too():
    assert containers(round_trip(OWN_VALUES, "--sidecar", "plain", "--metrics"))
    moved = installed(installed(COMMENTED, "--sidecar", "plain"), "--sidecar", "native")
    assert merged(moved, "--remove") == COMMENTED


def test_a_block_that_ends_the_file_without_a_line_break_gets_a_warning():
    text = "controller:\n  config:\n    log-format-upstream: >\n      $status"
    assert "may gain one" in helm_values(text, "--image", IMAGE).stderr
    assert "may gain one" not in helm_values(text + "\n", "--image", IMAGE).stderr
    assert containers(round_trip(text))


def test_utf_16_as_powershell_writes_it_is_read():
    assert installed(COMMENTED.encode("utf-16")) == "\ufeff" + installed(COMMENTED)


@pytest.mark.parametrize(
    "text",
    [
        "defaultBackend:\n  extraVolumes: &v\n  - name: a\ncontroller:\n  extraVolumes: *v\n",
        "controller:\n  extraVolumes: &v\n  - name: a\ndefaultBackend:\n  extraVolumes: *v\n",
        "defaultBackend: &b\n  extraVolumes:\n  - name: a\ncontroller:\n  <<: *b\n",
        "controller: &c\n  extraVolumes:\n  - name: a\ndefaultBackend:\n  <<: *c\n",
    ],
)
def test_what_shares_an_anchor_with_the_controller_does_not_change(text):
    once = installed(text)
    before, after = yaml.safe_load(text), yaml.safe_load(once)
    assert after["defaultBackend"] == before["defaultBackend"]
    assert after["controller"]["extraVolumes"][0] == {"name": "a"} and containers(after)
    restored = merged(once, "--remove")
    assert yaml.safe_load(restored) == before
    assert restored == text or text.startswith("controller")


@pytest.mark.skipif(not CHART, reason="set LAB_CHART to the ingress-nginx chart")
def test_the_charts_own_file_keeps_every_comment():
    text = (CHART / "values.yaml").read_text()
    comments = "".join(line for line in text.splitlines(True) if line.lstrip().startswith("#"))
    assert only_adds_lines(comments, round_trip(text))

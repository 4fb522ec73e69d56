"""Installing, running again and removing, on generated files."""

import random
import re

import pytest
import yaml

from tests.commands.generated import values_file
from tests.commands.values import containers, installed, merged

SEEDS = range(200)
FLAGS = [[], ["--stream"], ["--metrics", "--mode", "enforce"], ["--sidecar", "plain"]]


def chart_values(text, keys):
    *_, values = yaml.load_all(text, yaml.CSafeLoader)
    for key in keys:
        values = values[key]
    return yaml.load(values, yaml.CSafeLoader) if isinstance(values, str) else values


def users_own(value):
    """Without our items and include lines, and without what is then empty."""
    if isinstance(value, dict):
        return {key: kept for key in value if (kept := users_own(value[key]))}
    if isinstance(value, list):
        return [each for each in value if not each["name"].startswith("endpointsync")]
    return re.sub(r"(^|\n)include \S+", "", value).rstrip("\n") if isinstance(value, str) else value


def is_within(text, longer):
    remaining = iter(longer)
    return all(character in remaining for character in text)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_file_gains_only_ours_and_comes_back(seed):
    chance = random.Random(seed)
    (text, keys), flags = values_file(chance), chance.choice(FLAGS)
    once = installed(text, *flags)
    before, after = chart_values(text, keys), chart_values(once, keys)
    assert containers(after) and "\ninclude" in "\n" + after["controller"]["config"]["http-snippet"]
    assert users_own(after) == users_own(before)
    assert is_within(text, once)
    assert merged(once) == once
    upgraded = merged(once, "--image", "newer", "--mode", "off", "--metrics")
    assert {each["image"] for each in containers(chart_values(upgraded, keys))} == {"newer"}
    assert merged(once, "--remove") == merged(upgraded, "--remove") == text

    line_break = chance.choice(["\r\n", "\r"])
    encoding = chance.choice(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
    other = "\ufeff" + text.replace("\n", line_break)
    result = installed(other.encode(encoding), *flags)
    assert result == "\ufeff" + once.replace("\n", line_break)
    assert merged(result, "--remove") == other

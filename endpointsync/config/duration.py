"""Parses durations, as they are written in settings, flags and query parameters."""

import re

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# The quantifiers are possessive, so that a number can match in only one way. With backtracking, a
# long invalid text would take seconds to refuse.
_NUMBER = r"(\d++\.?+\d*+) *+"
_FLAGS = re.IGNORECASE | re.ASCII


def parse_seconds(text: str) -> float:
    """Reads a duration such as 90, 1.5m or 1h30m. Raises ValueError."""
    if re.fullmatch(_NUMBER, text, _FLAGS):
        return float(text)
    if not re.fullmatch(rf"({_NUMBER}[smhd] *+){{1,4}}", text, _FLAGS):
        raise ValueError(text)
    parts = re.findall(rf"{_NUMBER}([smhd])", text.lower())
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def parse_timeout(text: str) -> float:
    """Reads a duration, or any number that a script may have computed, such as .5 or 1e3. Raises
    ValueError."""
    try:
        return float(text)
    except ValueError:
        return parse_seconds(text.strip())

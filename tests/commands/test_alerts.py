"""The alerts, as Prometheus reads and evaluates them."""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.lab import ROOT

RULES = ROOT / "manifests/monitoring/rules.yaml"
# The base loader reads every value as text. Any other takes 0x90, which is 91 zeros, for a number.
CASES = yaml.load(Path(__file__).with_name("alert_cases.yaml").read_text(), yaml.BaseLoader)
LAST_MINUTE = 90  # The series of the cases are this long.


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_plain_rules_are_valid_and_the_same_as_the_operators():
    promtool("check", "rules", RULES)
    resource = yaml.safe_load(RULES.with_name("alerts.yaml").read_text())
    assert yaml.safe_load(RULES.read_text()) == resource["spec"]


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    groups = yaml.safe_load(RULES.read_text())["groups"]
    assert sorted(rule["alert"] for group in groups for rule in group["rules"]) == sorted(CASES)
    assert all(case["firing"] and case["alerts"] and case["quiet"] for case in CASES.values())


@pytest.fixture
def evaluate(name, tmp_path):
    """Fails unless these series make exactly the given alerts fire in each given minute."""
    link = f"https://example.com/docs/monitoring.md#{name.lower()}"

    def expected(alert):
        annotations = {"summary": alert["summary"], "runbook_url": link}
        return {"exp_labels": alert["labels"], "exp_annotations": annotations}

    def evaluate(series, alerts_by_minute):
        test = {
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in series.items()],
            "alert_rule_test": [
                {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": [*map(expected, each)]}
                for minute, each in alerts_by_minute.items()
            ],
        }
        file = tmp_path / "test.yaml"
        file.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
        promtool("test", "rules", file)

    return evaluate


@pytest.mark.parametrize("name", CASES)
def test_an_alert_fires_on_time_and_says_what_is_wrong(name, evaluate):
    case, minute = CASES[name], int(CASES[name]["minute"])
    evaluate(case["firing"], {minute - 1: [], minute: case["alerts"]})


@pytest.mark.parametrize("name", CASES)
def test_an_alert_stays_quiet_just_short_of_its_condition(name, evaluate):
    evaluate(CASES[name]["quiet"], {minute: [] for minute in range(LAST_MINUTE + 1)})

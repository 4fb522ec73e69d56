"""The alerts, as Prometheus reads and evaluates them."""

import subprocess

import yaml

from tests.lab import ROOT

RULES = ROOT / "manifests/monitoring/rules.yaml"


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_plain_rules_are_valid_and_the_same_as_the_operators():
    promtool("check", "rules", RULES)
    resource = yaml.safe_load(RULES.with_name("alerts.yaml").read_text())
    assert yaml.safe_load(RULES.read_text()) == resource["spec"]


def test_the_alerts_name_the_backend_and_the_ingress(tmp_path):
    def alert(name, *firing):
        link = f"https://example.com/docs/monitoring.md#{name.lower()}"
        expected = [
            {
                "exp_labels": labels | {"severity": "warning"},
                "exp_annotations": {"summary": summary, "runbook_url": link},
            }
            for labels, summary in firing
        ]
        return {"eval_time": "11m", "alertname": name, "exp_alerts": expected}

    series = {
        'endpointsync_backend_failing{pod="a",backend="web",cause="refused"}': 1,
        'endpointsync_backend_failing{pod="b",backend="web",cause="refused"}': 1,
        'endpointsync_backend_failing{pod="a",backend="cart",cause="empty"}': 1,
        'endpointsync_rule_unloaded_seconds{pod="a",object="ingress shop/new"}': 42,
        'endpointsync_rule_unloaded_seconds{pod="b",object="ingress shop/web"}': 3,
    }
    stuck = "The controller in a is 42s behind on ingress shop/new, which nginx has not loaded."
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": f"{n}+0x12"} for name, n in series.items()],
        "alert_rule_test": [
            alert(
                "EndpointsyncBackendFailing",
                ({"backend": "web", "cause": "refused"}, "web fails at every pod: refused."),
                ({"backend": "cart", "cause": "empty"}, "cart has no ready pod."),
            ),
            alert(
                "EndpointsyncControllerBehind", ({"pod": "a", "object": "ingress shop/new"}, stuck)
            ),
        ],
    }
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]})
    )
    promtool("test", "rules", tmp_path / "test.yaml")

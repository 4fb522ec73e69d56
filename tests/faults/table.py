"""Each fault replaces one piece of text in one file. `test` has the arguments for pytest."""

from typing import NamedTuple

_BACKENDS = "lua/endpointsync/pick/backends.lua"
_CHOOSE = "lua/endpointsync/pick/choose.lua"
_STORE = "lua/endpointsync/shared/store.lua"
_LATE_PUSH = (
    "tests/system/lease/test_generation_lock.py"
    "::test_a_late_repeated_or_fenced_push_gets_409_and_changes_nothing"
)
_SIMULATION = (
    "tests/commands/test_simulation.py::test_many_faults_break_no_promise_beside_a_quick_controller"
)


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str


FAULTS = {
    "never-early": Fault(
        _BACKENDS,
        "  local born_before, left_from = changes.cutoffs(backend)\n",
        "  local born_before, left_from = 0, 0\n",
        "tests/system/lab_checks/test_duel.py::test_we_serve_what_stock_fails",
    ),
    "pods-before-rules": Fault(
        _BACKENDS,
        "  local born_before, left_from = changes.cutoffs(backend)\n",
        "  local born_before, left_from = changes.NONE, changes.NONE\n",
        "tests/system/rules/test_rules_first.py::test_new_pods_are_not_reached_before_their_rules",
    ),
    "syncs-back-to-back-end-a-change": Fault(
        "endpointsync/model/evidence.py",
        "CATCH_UP_SECONDS = 2",
        "CATCH_UP_SECONDS = 0",
        "tests/unit/test_pending_changes.py::test_a_sync_right_after_another_proves_nothing",
    ),
    "old-worker-gains-a-pod": Fault(
        "lua/endpointsync/pick/changes.lua",
        "progress.current_at() <= applied_at and",
        "applied_at == NONE and",
        _SIMULATION,
    ),
    "claim-before-the-post-is-read": Fault(
        "endpointsync/nginx/plane.py",
        "LeaseGoal.RENEW if unread or ",
        "LeaseGoal.RENEW if ",
        _SIMULATION,
    ),
    "no-deadline-for-a-post": Fault(
        _STORE,
        "local CONFIRM_MS = 2000",
        "local CONFIRM_MS = 3600000",
        "tests/system/lease/test_unconfirmed_posts.py"
        "::test_a_newer_post_wins_while_the_sidecar_gets_no_cpu",
    ),
    "stale-list-meets-a-new-weight": Fault(
        _STORE,
        'dict:get("is_stale") == 1 and 0 or ',
        "",
        "tests/system/rules/test_rules_first.py"
        "::test_a_stale_list_never_meets_a_canarys_new_weight",
    ),
    "backlog-never-gives-way": Fault(
        "endpointsync/cluster/connection.py",
        "if busy > _SLICE_SECONDS:",
        "if False:",
        "tests/system/lease/test_unconfirmed_posts.py"
        "::test_a_backlog_leaves_time_for_pushes_and_for_the_supervisor",
    ),
    "expired-watch-is-never-replaced": Fault(
        "endpointsync/cluster/watch.py",
        " and error.status not in VERSION_REFUSED",
        "",
        _SIMULATION,
    ),
    "crash-moves-to-the-next-pod": Fault(
        _CHOOSE,
        "  return failure.reached\n",
        "  return false\n",
        "tests/system/traffic/test_retries.py"
        "::test_a_request_that_crashes_its_hashed_pod_reaches_no_other",
    ),
    "no-trial": Fault(
        _CHOOSE,
        "request.lookups.admit(request, backend, peer, key)",
        "true",
        "tests/system/traffic/test_trial.py"
        "::test_a_cold_pod_costs_one_request_and_then_gets_its_share",
    ),
    "overload-is-silence": Fault(
        "endpointsync/eject/health_checker.py",
        "if case.drops_connects and report.peer in self._overloaded_at:",
        "if False:",
        "tests/system/ejection/test_requests_at_lost_pods.py"
        "::test_pods_that_are_only_overloaded_are_not_ejected",
    ),
    "no-last-resort": Fault(
        _CHOOSE,
        "local OWN_PODS = { READY, LAST_RESORT }",
        "local OWN_PODS = { READY }",
        "tests/system/traffic/test_pods_before_routes.py"
        "::test_unready_pods_serve_as_in_stock_when_nothing_else_is_left",
    ),
    "fenced-push-is-applied": Fault(_STORE, "push.epoch ~= state.epoch", "false", _LATE_PUSH),
    "late-push-is-applied": Fault(_STORE, "push.base ~= state.generation", "false", _LATE_PUSH),
    "entry-outlives-its-lease": Fault(
        _STORE,
        "(epoch or 0) >= oldest_epoch",
        "true",
        "tests/system/lease/test_generation_lock.py::test_a_lapsed_lease_is_final",
    ),
    "retry-keeps-an-old-list": Fault(
        "lua/endpointsync/pick/request.lua",
        "  refresh(request)\n",
        "",
        "tests/system/rules/test_rules_first.py"
        "::test_a_hashed_retry_is_not_bound_by_the_view_of_an_earlier_lease",
    ),
    "stock-balancer-misses-a-post": Fault(
        _BACKENDS,
        "    posts.catch_up(name)\n",
        "    return backend\n",
        "tests/system/traffic/test_post_decoding.py"
        "::test_every_post_arrives_and_only_a_lease_skips_rebuilds[leased]",
    ),
}

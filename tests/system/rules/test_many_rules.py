"""Large Ingresses, and many of them, cost the sidecar and nginx no more than their size."""

import contextlib

import pytest

from tests.lab.apps import A, B, rule
from tests.lab.census import Census
from tests.lab.process import until

GUARD = {"whitelist-source-range": "127.0.0.0/8"}
GROWTH = 8  # from the small case to the large one
# Counts this worker's Lua instructions in hundreds. Compiled code would not call the hook.
COUNT_INSTRUCTIONS = """
jit.off() jit.flush()
package.loaded.hundreds = 0
debug.sethook(function() package.loaded.hundreds = package.loaded.hundreds + 1 end, "", 100)
"""


def test_many_hosts_beneath_a_crowded_wildcard_delay_no_bystander(lab, ingress, sidecar, scene):
    bystander = lab.app("web", [A], host="web.other.test")
    scene.start()
    scene.begin_sync()
    crowd = [[rule("*.shop.test", f"app{n}", 80, f"/app{n}")] for n in range(500)]
    lab.cluster.each(lambda n: scene.expose(f"app{n}", crowd[n]), range(len(crowd)))
    scene.catch_up()
    child = sidecar.child
    scene.expose("new", [rule(f"host{n}.shop.test", "new") for n in range(100)])

    def has_answered():
        with contextlib.suppress(ConnectionError):
            return sidecar.get("/status", seconds=1).json["ingresses"]["objects"] == count

    count = len(lab.cluster.items("Ingress"))
    until(lambda: sidecar.child != child or has_answered(), 60)
    assert sidecar.child == child
    bystander.set([B])
    scene.catch_up()
    assert (ingress.served(bystander.host), sidecar.child) == ({B}, child)


def edit_many_hosts(lab, scene, name, count):
    app = lab.app(name, exposed=False)
    scene.expose(name, [rule(f"host{n}.{name}.test", name) for n in range(count)])
    return lambda: app.annotate(GUARD)


def delete_many_snippets(lab, scene, name, count):
    def expose(n):
        rules = [rule(f"{name}.test", name, 80, f"/app{n}")]
        scene.expose(f"{name}{n}", rules, {"configuration-snippet": f"# {n}"})

    for n in range(count):
        expose(n)
    return lambda: [lab.cluster.delete("Ingress", "shop", f"{name}{n}") for n in range(count)]


@pytest.mark.parametrize(("prepare", "small"), [(edit_many_hosts, 80), (delete_many_snippets, 40)])
def test_the_work_for_a_change_grows_as_its_size(lab, sidecar, scene, prepare, small):
    census = Census(sidecar)
    scene.start()
    scene.begin_sync()
    lines = []
    for name, count in (("small", small), ("large", GROWTH * small)):
        change = prepare(lab, scene, name, count)
        scene.catch_up()
        lines.append(census.lines_run(lambda: (change(), scene.catch_up())))  # noqa: B023
    print(f"lines run: {lines}")
    # Quadratic work would grow by the square. The factor of 2 allows for timers and our questions.
    assert lines[1] <= 2 * GROWTH * lines[0]


def test_a_controller_that_is_stuck_for_days_costs_no_more_and_more(lab, ingress, sidecar, scene):
    """A review app comes every 7 s. To save time, each Ingress here has the hosts of a hundred."""
    batches, hosts = 124, 100
    app, census = lab.app("web", [A]), Census(sidecar)
    scene.start()
    scene.begin_sync()
    app.set([B])

    def live_through(day, batches):
        for batch in range(batches):
            names = [f"d{day}-b{batch}-h{n}" for n in range(hosts)]
            scene.expose(names[0], [rule(f"{name}.review.test", name) for name in names])
            lab.cluster.delete("Ingress", "shop", names[0])
        scene.catch_up()
        free_bytes = sidecar.plane()["nginx"]["dict_free_bytes"]
        assert ingress.served(app.host) == {B}  # each worker has now read what has changed
        ingress.lua(COUNT_INSTRUCTIONS)
        assert ingress.served(app.host, 200) == {B}
        instructions = sum(ingress.lua("debug.sethook() return package.loaded.hundreds"))
        return census.blocks(), free_bytes, instructions

    figures = [live_through(0, 1), live_through(1, batches), live_through(2, batches)]
    print(f"blocks, free bytes and instructions: {figures}")
    blocks, free_bytes, instructions = zip(*figures, strict=True)
    # By the end of the first day, any bound has been reached.
    apps = batches * hosts
    grown = {
        "the sidecar's memory": blocks[2] - blocks[1] > apps / 2,
        "nginx's memory": free_bytes[1] - free_bytes[2] > 16 * apps,
        "the work for a request": instructions[2] > 3 * instructions[0],
    }
    assert [what for what in grown if grown[what]] == []

"""`fleet backends`: merges the tables of nginx backends from all ingress-nginx pods (*replicas*).

A backend has one row if the replicas agree on it, and otherwise a row for each variant. The column
ON names the replicas to which a row applies.
"""

from endpointsync.commands import text
from endpointsync.commands.backends import HEADINGS, cells
from endpointsync.tools.fleet.merging import Answers, Merged, gather, who


def merge(answers: Answers) -> Merged:
    lines = [
        f"{replica}: {line}"
        for replica, answer in answers.items()
        for line in text.unhealthy(answer["problem"])
    ]
    rows = gather(
        {
            replica: (tuple(cells(row)) for row in each["backends"])
            for replica, each in answers.items()
        }
    )
    table = [[row[0], who(replicas, answers), *row[1:]] for row, replicas in rows.items()]
    if table:
        head = [HEADINGS[0], "ON", *HEADINGS[1:]]
        lines += text.table([head, *sorted(table, key=lambda row: str(row[0]))])
    else:
        lines.append(f"No backend matches on {who(list(answers), answers)}.")
    for replica, answer in answers.items():
        if more := answer["matching"] - len(answer["backends"]):
            lines.append(f"({replica} has {more:,} more; use a filter)")
    return Merged(lines)

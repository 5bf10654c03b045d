"""A server's models, queues and workers, as a table."""

from rich.console import Console
from rich.table import Column, Table

from latentgate.client.api import Api
from latentgate.client.terminal import printable


def show(api: Api) -> None:
    counts = (Column(name, justify="right") for name in "waiting running capacity workers".split())
    table = Table(Column("model", overflow="fold"), "kind", *counts, box=None, pad_edge=False)
    pools = api.get("/v1/status")["pools"]
    if from_hub := any(worker.get("revision") for pool in pools for worker in pool["workers"]):
        table.add_column("revision")
    for pool in pools:
        workers = pool["workers"]
        revisions = sorted({(worker.get("revision") or "-")[:7] for worker in workers})
        cells = (
            "\n+ ".join([pool["model"], *pool["adapters"]]),
            pool["kind"] or "?",
            pool["waiting"],
            pool["running"],
            sum(worker["capacity"] for worker in workers),
            len(workers),
            *(["\n".join(revisions)] if from_hub else []),
        )
        table.add_row(*(printable(str(cell)) for cell in cells))
    Console(markup=False, emoji=False).print(table)

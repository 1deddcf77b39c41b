"""`tidings shards prune` and `recover`, which work on recovery logs."""

from pathlib import Path
from typing import Annotated

import typer

from .common import Address
from .output import tell
from .shards_common import Selector, ShardId, operating


def prune(
    selector: Selector,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go.")] = False,
    address: Address = None,
) -> None:
    """Delete now what recovery no longer needs. A running primary does so by itself."""
    from ..consumer.hints import Hints
    from ..consumer.log_pruning import hinted_bases, prune_log

    with operating(address) as operator:
        client = operator.cluster.client
        for shard in operator.select(selector):
            log, hints = shard.spec.log, Hints(operator.etcd, shard.spec.hints)
            bases = client.run(hinted_bases(client.core, log, hints))
            files = client.run(prune_log(client.core, log, bases, dry_run=dry_run))
            size = sum(file.end - file.begin for file in files)
            verb = "would prune" if dry_run else "pruned"
            print(f"{shard.id}: {verb} {len(files)} files, of {size:,} bytes")


def recover(
    id: ShardId,
    folder: Annotated[Path, typer.Argument(help="A folder that is new or empty.")],
    address: Address = None,
) -> None:
    """Rebuild a shard's RocksDB or SQLite in a folder. The shard goes on undisturbed."""
    from ..consumer import playback
    from ..consumer.hints import Hints

    with operating(address) as operator:
        client, spec = operator.cluster.client, operator.find(id).spec
        hints = Hints(operator.etcd, spec.hints)
        number = client.run(playback.recover(client.core, spec.log, hints, folder))
    tell(f"{folder} holds {id} as of its commit {number:,}")

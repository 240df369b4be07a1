"""`gpudsl cache`: looks at the disk cache, and empties it."""

import typer

from gpudsl.base.disk_cache import Store
from gpudsl.cli.failures import reported

cache = typer.Typer(no_args_is_help=True, help="Look at the cache of compiled code, or empty it.")


@cache.command()
def info() -> None:
    """Say where the cache is, and how full."""
    with reported():
        store = Store.of_user()
        sizes = [entry.nbytes for entry in store.entries()]
    typer.echo(f"folder   {store.folder}\nentries  {len(sizes):,}")
    typer.echo(f"bytes    {sum(sizes):,} of {store.capacity:,}")


@cache.command()
def clear() -> None:
    """Remove every entry. Programs that are running go on."""
    with reported():
        store = Store.of_user()
        count = sum(1 for _ in store.entries())
        store.trim(0)
    typer.echo(f"removed {count:,} entries from {store.folder}")

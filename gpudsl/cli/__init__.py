"""The `gpudsl` command, assembled from the subcommands in this package."""

import typer

from gpudsl.base.location import boundary
from gpudsl.cli import running, shipping
from gpudsl.cli.cache import cache
from gpudsl.cli.doctor import doctor

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
# Each command is a boundary: its callers are typer and a script, which no error should blame.
for _command in (running.run, running.check, running.explain, running.profile):
    # Unknown options are let through for `-1.5`.
    app.command(context_settings={"ignore_unknown_options": True})(boundary(_command))
for _other in (shipping.build, shipping.inspect, shipping.serve, doctor):
    app.command()(boundary(_other))
app.add_typer(cache, name="cache")


@app.callback()
def _group() -> None:
    """Tensor programs as values, with interchangeable interpreters."""


def main() -> None:
    """Runs the command line."""
    app(prog_name="gpudsl")

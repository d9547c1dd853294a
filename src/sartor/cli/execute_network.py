"""`sartor execute-network`."""

from typing import Any

import typer

# It reads its own flags, whose forms Typer lacks.
SETTINGS: dict[str, Any] = {
    "add_help_option": False,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
}


def execute_network(context: typer.Context) -> None:
    """Run a model with the flags and tensor files of Arm NN's ExecuteNetwork."""
    from sartor.tools.execute_network import execution, flags

    execution.execute(flags.parse(context.args))

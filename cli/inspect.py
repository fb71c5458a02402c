"""`graphopt inspect`."""

import click


@click.command()
def inspect() -> None:
    """Describe a model."""

"""`graphopt completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    For bash or zsh, add `eval "$(graphopt completion bash)"` to the shell's start-up file. For fish, add
    `graphopt completion fish | source`.
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(context.find_root().command, {}, "graphopt", "_GRAPHOPT_COMPLETE").source())

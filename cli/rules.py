"""`graphopt rules`."""

import json
import shutil
import textwrap

import click

from graphopt.cli import flags
from graphopt.cli.terminal import printable


@click.command()
@click.argument("name", required=False, shell_complete=flags.complete_rule)
@flags.rule_files
@flags.as_json
def rules(name: str | None, rules: tuple[str, ...], as_json: bool) -> None:
    """List the rules and passes, those of one topic, tag or standing, or explain one."""
    from graphopt.rewrites.catalog import describe

    entries = describe(name, rules)
    if as_json:
        click.echo(json.dumps([vars(entry) for entry in entries]))
    elif [entry.name for entry in entries] == [name]:
        (entry,) = entries
        facts = [f"Topic: {entry.topic}", f"Results: {entry.promise}", f"Runs: {entry.when}"]
        facts += [f"Standing: {entry.standing} ({entry.standing_detail})"] * bool(entry.standing)
        blocks = (
            entry.name,
            textwrap.fill(entry.doc, 100),
            textwrap.indent(entry.text, "    "),
            "\n".join(facts),
        )
        click.echo(printable("\n\n".join(filter(None, blocks)), lines=True))
    else:
        width = max(shutil.get_terminal_size((160, 0)).columns - 48, 30)
        for topic in dict.fromkeys(entry.topic for entry in entries):
            click.secho(printable(topic), bold=True)
            for entry in (e for e in entries if e.topic == topic):
                gist = "".join(f"[{tag}] " for tag in entry.tags) + (
                    entry.text.partition(":")[2] or entry.doc
                )
                gist = gist.partition("given ")[0] if entry.text else gist
                gist = textwrap.shorten(gist, width, placeholder=" ...")
                click.echo(printable(f"  {entry.name:34} {entry.standing or 'pass':7} {gist}"))

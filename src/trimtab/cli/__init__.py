"""The `trimtab` command. It starts quickly, so each subcommand imports only what it needs."""

from trimtab.cli.commands import main

__all__ = ["main"]

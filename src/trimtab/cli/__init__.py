"""The `trimtab` command."""

import gc


def main() -> int:
    # What is imported stays for good. Not looking for garbage in it, then or at exit, saves a
    # fifth of a short launch.
    gc.disable()
    from trimtab.cli import commands

    gc.freeze()
    gc.enable()
    return commands.main()

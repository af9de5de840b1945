"""The `trimtab` command."""

import gc


def main() -> int:
    # What is imported stays for good. Not looking for garbage in it, then or at exit, shortens
    # a launch.
    gc.disable()
    from trimtab.cli import commands

    gc.freeze()
    gc.enable()
    return commands.main()

"""`python -m trimtab_emulator` is `trimtab-emulate`."""

from .cli import main

raise SystemExit(main())

"""`python -m smokecal.flows`, which is equivalent to the `smokecal` command."""

from smokecal.flows.cli import main

main()

"""The entry point for `torchrun -m usd`."""

from usd.cli.main import main

main()

"""`python -m minimax_plugin` is `minimax-plugin`."""

from .tools.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

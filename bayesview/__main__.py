"""Entry point of `python -m bayesview`, equivalent to the `bayesview` command."""

from bayesview.cli import main

if __name__ == "__main__":
    main()

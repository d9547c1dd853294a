"""`python -m sartor` is the `sartor` command."""

from sartor.cli import main

if __name__ == "__main__":
    main()

"""`python -m gpudsl`."""

from gpudsl.cli import main

if __name__ == "__main__":
    main()

"""`python -m torchrl_fe`."""

from torchrl_fe.cli import main

if __name__ == "__main__":
    main()

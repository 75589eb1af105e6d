"""`python -m omle_jax` is the `omle` command."""

from omle_jax.cli.main import main

if __name__ == "__main__":
    main()

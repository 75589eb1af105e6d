"""The entry point of `omle` and of `python -m omle_jax`."""

from omle_jax.cli.interrupts import exit_on_interrupt


def main() -> None:
    """Run the command, with Ctrl-C taken care of before anything slow is imported."""
    exit_on_interrupt()
    from omle_jax.cli import main as commands

    commands.main()


if __name__ == "__main__":
    main()

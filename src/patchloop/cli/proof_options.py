"""The proof options that `verify` and `run` share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from patchloop.proof.results import ChangeType

_OPTIONS = (
    click.option("--setup-command", metavar="CMD", help="Installs the dependencies."),
    click.option("--test-command", metavar="CMD", help="Runs the tests."),
    click.option("--junit", metavar="FILE", help="The JUnit XML that the test command writes."),
    click.option("--network", is_flag=True, help="Let the tests use the network."),
    click.option(
        "--accept-test-change",
        "accept_test_changes",
        metavar="GLOB",
        multiple=True,
        help="Accept that these tests, or those in these files, are removed or weakened.",
    ),
    click.option(
        "--accept-uncovered",
        metavar="GLOB",
        multiple=True,
        help="Accept that no test executes these functions, or those in these files.",
    ),
    click.option(
        "--change-type",
        type=click.Choice(["fix", "feature", "refactor"], case_sensitive=False),
        default="fix",
        show_default=True,
        help="A refactor needs no failing test.",
    ),
)

no_sandbox_option = click.option(
    "--no-sandbox", is_flag=True, help="Run every command with your own permissions."
)


def proof_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them to `command` as one argument: `proof`."""

    @functools.wraps(command)
    def invoke_command(
        *args: Any,
        setup_command: str | None,
        test_command: str | None,
        junit: str | None,
        network: bool,
        accept_test_changes: tuple[str, ...],
        accept_uncovered: tuple[str, ...],
        change_type: ChangeType,
        **other_options: Any,
    ) -> Any:
        from patchloop.proof import ProofOptions

        proof = ProofOptions(
            setup_command=setup_command,
            test_command=test_command,
            junit=junit,
            network=network,
            accept_test_changes=accept_test_changes,
            accept_uncovered=accept_uncovered,
            change_type=change_type,
        )
        return command(*args, proof=proof, **other_options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), invoke_command)

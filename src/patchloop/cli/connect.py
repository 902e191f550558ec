"""`patchloop connect`: add patchloop to the MCP configuration of other agents."""

from pathlib import Path

import click

from patchloop.annotations import agent_config
from patchloop.workspace.transaction import FileContent, write_files_atomically


@click.command()
@click.argument(
    "names", nargs=-1, type=click.Choice(list(agent_config.CONFIG_FILES), case_sensitive=False)
)
@click.option(
    "--repo",
    default=".",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The project directory.  [default: current directory]",
)
@click.option("--port", type=click.IntRange(1, 65535), help="The server's port, if not 4747.")
def command(names: tuple[str, ...], repo: Path, port: int | None) -> None:
    """Set up OpenCode, Claude Code and Cursor (or those named) to use patchloop's tools."""
    launch_command = [
        *agent_config.build_launch_command(),
        *(["--port", str(port)] if port else []),
    ]
    new_configs: dict[Path, str | None] = {}  # None if the file needs no change
    for name in names or agent_config.CONFIG_FILES:
        path = agent_config.find_config_file(name, repo)
        new_configs[path] = agent_config.render_connected_config(name, path, launch_command)
    # A configuration file can be a symlink to a file outside `repo`. Update its target.
    write_files_atomically(
        Path("/"),
        {
            str(path.resolve().relative_to("/")): FileContent(text.encode())
            for path, text in new_configs.items()
            if text is not None
        },
    )
    for path, text in new_configs.items():
        click.echo(f"{path} is set up already." if text is None else f"Wrote {path}.")
    click.echo("Restart the agent, then ask it to watch for annotations.")

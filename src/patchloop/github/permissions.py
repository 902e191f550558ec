"""Repository permissions of GitHub users."""

from urllib.parse import quote

from patchloop.github.client import GitHubClient, GitHubRequestError
from patchloop.github.schemas import CollaboratorPermission


async def has_write_access(github: GitHubClient, repo_name: str, login: str) -> bool:
    path = f"/repos/{repo_name}/collaborators/{quote(login, safe='')}/permission"
    try:
        collaborator = await github.get_resource(path, CollaboratorPermission)
    except GitHubRequestError as error:
        if error.status_code == 404:
            return False
        raise
    return collaborator.permission in ("admin", "maintain", "write")

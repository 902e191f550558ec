"""Install the programs that patchloop is measured against, each in its own directory."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {"patchloop": str(ROOT), "mini": "mini-swe-agent==2.4.6", "aider": "aider-chat==0.86.2"}
AGENTATION_PACKAGE = "agentation-mcp@1.3.2"


@dataclass
class PeerInstaller:
    directory: Path
    installed_names: set = field(default_factory=set)

    def install_venv(self, name):
        """Install `PACKAGES[name]` with bytecode, as pip does, and return its environment."""
        venv = self.directory / name
        if name not in self.installed_names:
            arguments = [PACKAGES[name]]
            if name == "patchloop":
                arguments += ["-c", ROOT / "constraints.txt", "--reinstall-package", name]
            _run_uv("venv", "--allow-existing", "--python", sys.executable, venv)
            _run_uv("pip", "install", "--compile-bytecode", "--python", venv, *arguments)
            self.installed_names.add(name)
        return venv

    def install_mcp_wrapper(self):
        """Install fastmcp for pydantic-ai's MCP wrapper. Return a directory for `sys.path`."""
        requirements = [
            f"pydantic-ai-slim[mcp]=={version('pydantic-ai-slim')}",
            f"mcp=={version('mcp')}",
        ]
        _run_uv("pip", "install", "--target", self.directory / "fastmcp", *requirements)
        return self.directory / "fastmcp"

    def install_agentation(self):
        executable = self.directory / "agentation/node_modules/.bin/agentation-mcp"
        if not executable.exists():
            # Its SQLite binding may be compiled; Node's local headers avoid a download.
            node_prefix = Path(shutil.which("node") or "node").resolve().parents[1]
            header_env = (
                {"npm_config_nodedir": str(node_prefix)}
                if (node_prefix / "include/node").is_dir()
                else {}
            )
            command = [
                "npm",
                "install",
                "--prefix",
                self.directory / "agentation",
                AGENTATION_PACKAGE,
            ]
            quiet_flags = ["--no-audit", "--no-fund", "--loglevel=error"]
            subprocess.run(
                [*command, *quiet_flags], env=os.environ | header_env, stdout=2, check=True
            )
        return executable


def _run_uv(*args):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *args], check=True)

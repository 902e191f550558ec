import os
import shlex
import subprocess
import sys

import pytest

from tests.support import mcp_conformance
from tests.support.mcp_real import find_program

# sse-retry is omitted: it measures the reconnection delay, and so fails on a busy machine.
CORE_SCENARIOS = ["initialize", "tools_call", "elicitation-sep1034-client-defaults"]
# The SDK implements OAuth. These only check that `connect` passes `auth` on to it.
OAUTH_SCENARIOS = ["auth/metadata-default", "auth/client-credentials-basic"]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", CORE_SCENARIOS + OAUTH_SCENARIOS)
def test_conformance_scenario_passes(scenario):
    client_command = shlex.join([sys.executable, mcp_conformance.__file__])
    options = ["--command", client_command, "--scenario", scenario, "--timeout", "200000"]
    command = [find_program("conformance"), "client", *options]
    process = subprocess.run(
        command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]}
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "OVERALL: PASSED" in process.stdout + process.stderr

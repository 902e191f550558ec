name: patchloop
description: Turn a labelled issue into a proven draft pull request, or prove any pull request.
branding:
  icon: check-circle
  color: green

inputs:
  github-token:
    description: Reads the repository. To fix issues it also pushes, opens the pull request and comments.
    default: ${{ github.token }}
  label:
    description: The label that starts a run.
    default: patchloop
  fail-on:
    description: The verdicts that fail a pull request's job.
    default: broken,tampered
  args:
    description: Extra flags for `patchloop run` or `patchloop verify`, quoted as in a shell.
    default: ""

outputs:
  status:
    description: The run's final status, or `skipped` if the event started no run.
    value: ${{ steps.patchloop.outputs.status }}
  verdict:
    description: proven, preserved, unproven, tampered or broken.
    value: ${{ steps.patchloop.outputs.verdict }}
  pr-url:
    description: The pull request that the run opened or updated.
    value: ${{ steps.patchloop.outputs.pr-url }}
  artifacts-dir:
    description: The directory with the run's patch, proof and conversation.
    value: ${{ steps.patchloop.outputs.artifacts-dir }}

runs:
  using: composite
  steps:
    - name: Set up Python for patchloop
      id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.14"
        # PATH stays as it is for the project's tests and for the job's later steps.
        update-environment: false

    - name: Install patchloop and its sandbox
      shell: bash
      env:
        PYTHON_EXECUTABLE: ${{ steps.python.outputs.python-path }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        PATH="$(dirname "$PYTHON_EXECUTABLE"):$PATH" scripts/install
        scripts/tools/sandbox
        # Ubuntu restricts the user namespaces that bubblewrap needs. Only an ephemeral runner
        # is reconfigured.
        if [ "$RUNNER_ENVIRONMENT" = github-hosted ] && [ "$RUNNER_OS" = Linux ]; then
          sudo sysctl --ignore --quiet --write kernel.apparmor_restrict_unprivileged_userns=0
        fi

    - name: Run patchloop
      id: patchloop
      shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.github-token }}
        PATCHLOOP_TRIGGER_LABEL: ${{ inputs.label }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_ARGS: ${{ inputs.args }}
      run: |
        cd "$(mktemp -d)"
        "$GITHUB_ACTION_PATH/.venv/bin/python" "$GITHUB_ACTION_PATH/scripts/action.py"

FROM python:3.14-slim

# Add the toolchains of your own repositories here, such as golang-go, npm, cargo or maven.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ca-certificates git tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/patchloop/
COPY src /opt/patchloop/src
RUN pip install --no-cache-dir --constraint /opt/patchloop/constraints.txt /opt/patchloop

RUN useradd --create-home patchloop && install --directory --owner patchloop /data
USER patchloop
WORKDIR /home/patchloop
ENV PATCHLOOP_HOME=/data

# tini reaps the processes that a repository's tests leave behind.
ENTRYPOINT ["tini", "--", "patchloop"]
CMD ["worker"]

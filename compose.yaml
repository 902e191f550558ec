# The server, two workers and Postgres. The profiles `ollama` and `opencode` add those services.
# See docs/deployment.md. This file was checked with `docker compose config`, and never started.

x-patchloop: &patchloop
  build: .
  restart: unless-stopped
  depends_on:
    postgres:
      condition: service_healthy
  env_file:
    - path: .env
      required: false
  environment:
    PATCHLOOP_HOME: /data
    PATCHLOOP_DATABASE_URL: postgresql://patchloop@postgres/patchloop
    PATCHLOOP_SERVER_TOKEN: ${PATCHLOOP_SERVER_TOKEN:?Put a long random one in .env}
    PGPASSWORD: ${POSTGRES_PASSWORD:?Put a long random one in .env}
    OLLAMA_BASE_URL: http://ollama:11434/v1

services:
  patchloop:
    <<: *patchloop
    command: [serve, --host, 0.0.0.0, --json-logs]
    ports:
      - 127.0.0.1:4747:4747
    volumes:
      - server:/data
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4747/health')"]
      interval: 15s

  worker:
    <<: *patchloop
    command: [worker, --concurrency, "2", --json-logs]
    deploy:
      replicas: 2
    stop_grace_period: 15m
    # bubblewrap makes namespaces and mounts /proc, which Docker's default profiles forbid.
    security_opt:
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: patchloop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Put a long random one in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, patchloop]
      interval: 2s
      retries: 30

  ollama:
    profiles: [ollama, opencode]
    image: ollama/ollama
    environment:
      OLLAMA_CONTEXT_LENGTH: 32768
    ports:
      - 127.0.0.1:11434:11434
    volumes:
      - ollama:/root/.ollama

  # For scripts on the host that attach to it, with ./workspaces mapped to /workspaces.
  opencode:
    profiles: [opencode]
    image: ghcr.io/anomalyco/opencode
    command: [serve, --hostname, 0.0.0.0, --port, "4096"]
    depends_on: [ollama]
    environment:
      OPENCODE_SERVER_PASSWORD: ${OPENCODE_API_KEY:?Put a long random one in .env}
      OPENCODE_CONFIG_CONTENT: >-
        {"provider": {"ollama": {"npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": "http://ollama:11434/v1"},
        "models": {"${OLLAMA_MODEL:-qwen2.5-coder:3b}": {}}}}}
    ports:
      - 127.0.0.1:4096:4096
    volumes:
      - ./workspaces:/workspaces

volumes:
  server:
  postgres:
  ollama:

"""One package for each back end. `agent.backend_registry` lists them."""

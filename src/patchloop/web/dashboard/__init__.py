"""The dashboard: server-rendered pages for runs and annotations, and Prometheus metrics."""

"""The HTTP server: Label Studio's ML backend protocol, the dashboard and the Prometheus metrics."""

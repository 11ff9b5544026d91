"""The dashboard: a static page, and the JSON API that it polls."""

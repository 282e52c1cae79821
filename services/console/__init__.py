"""The web console: static files that use nothing but the HTTP API."""

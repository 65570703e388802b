"""The HTTP server: routes, guards and streamed responses."""

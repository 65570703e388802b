"""The control plane: it keeps workers alive, routes requests to them and makes live changes."""

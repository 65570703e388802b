"""A request's images: fetched, decoded, resized for the model, and placed in the prompt."""

"""Write the grammar for a request's schema and tools, in llguidance's dialect of Lark."""

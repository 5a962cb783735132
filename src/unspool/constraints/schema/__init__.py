"""Compiles a JSON Schema: rules, then the shapes that obey them, then a grammar and a cursor that plans endings."""

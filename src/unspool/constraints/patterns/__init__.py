"""Regular expressions: read once, then written out for llguidance and searched for short matches."""

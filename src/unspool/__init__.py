"""unspool turns any next-token model into finished, well-formed output, fast."""

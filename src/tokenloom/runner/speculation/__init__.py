"""Several tokens a step: drafters guess, and one verifier keeps what the model would have drawn anyway."""

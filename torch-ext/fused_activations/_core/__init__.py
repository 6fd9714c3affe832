"""What every operation builds on: the activations, descriptions of a call, checks and geometry."""

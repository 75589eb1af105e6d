"""Properties of one model: revealing strength, its projection, operators and alignment."""

"""Settings: composed by Hydra, converted once to dataclasses, then checked. Imports no torch."""

"""The model contract, the families that meet it, and their saved form."""

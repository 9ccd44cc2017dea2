"""Training a model until what it writes has the statistics asked for."""

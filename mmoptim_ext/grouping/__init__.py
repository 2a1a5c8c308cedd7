"""Rules -> plan -> merged groups. Nothing here knows a Runner or changes a model."""

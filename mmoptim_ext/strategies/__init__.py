"""Strategies for FlexibleRunner that shard a model, and save it as DDP would."""

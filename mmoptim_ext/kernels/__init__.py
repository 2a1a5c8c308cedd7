"""The fused step. Every call to a private kernel of torch is in this folder."""

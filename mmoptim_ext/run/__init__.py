"""All that needs a Runner: where a run starts, where it is, and how it saves and stops."""
